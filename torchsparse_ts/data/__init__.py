"""From what a user hands over to checked numbers on one clock, and labels back onto results."""
