"""The search that offers blocks to a fit, and the cleaning of cells."""
