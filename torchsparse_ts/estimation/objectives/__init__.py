"""The losses that `newton.descended` minimises."""
