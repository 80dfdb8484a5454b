"""The types that every model shares: terms, a design, a family of responses, and a fit."""
