"""What a fit says of the future: one-step means, paths, and whether they stay bounded."""
