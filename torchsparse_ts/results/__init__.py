"""The answers of a fit, with the labels of the user's data."""
