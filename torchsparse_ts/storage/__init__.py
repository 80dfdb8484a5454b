"""Saved models: the file, what each kind of fit stores in it, and the reader of each older format."""
