"""The parametric dual simplex method, compiled for a CPU."""
