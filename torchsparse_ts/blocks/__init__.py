"""One file for each kind of term: its columns, their future, its description and its stored form."""
