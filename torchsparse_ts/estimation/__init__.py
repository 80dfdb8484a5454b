"""Scores, selection, variances, refits and intervals: the two-step engine."""
