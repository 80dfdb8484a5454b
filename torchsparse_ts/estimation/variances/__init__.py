"""Conditional variances, which weight the second step."""
