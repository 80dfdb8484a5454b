"""Evaluation processes by their exact likelihood, whose rows are the events themselves."""
