"""One table of how the library does with default settings, on broad protocols and beside its peers."""
