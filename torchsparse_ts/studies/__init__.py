"""Repeated fits: Monte Carlo studies and backtests."""
