"""From checked numbers to a `Design`: lags, bases, deterministic terms, increments and event blocks."""
