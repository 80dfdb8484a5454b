"""Conditional means: the ready drifts, and the forms in which users write their own."""
