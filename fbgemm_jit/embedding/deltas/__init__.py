"""Deltas: the rows that have changed in a training module, for the modules that serve it."""
