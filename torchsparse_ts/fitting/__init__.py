"""From checked data and settings to a result: which design is fitted, and what is searched for."""
