"""Trained tables that are keyed by raw ids: how keys become rows, and how users edit those."""
