"""The estimators: they convert input, call an engine and name its results."""
