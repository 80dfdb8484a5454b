"""The first step, and the support that it leads to."""
