"""Pruning of tables, during training and after it, and the update of quantized rows in place."""
