"""Rearranges pooled embeddings: their blocks of columns, and their devices."""
