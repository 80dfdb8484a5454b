"""What is not a link: seasons, trends, shifts, levels and factors, found by testing them against a fit."""
