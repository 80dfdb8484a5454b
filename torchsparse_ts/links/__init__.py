"""From a fit to tests of its links, and to the graph of what drives what."""
