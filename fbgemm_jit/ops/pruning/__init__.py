"""Pruning of quantized tables, and their update in place."""
