"""FBGEMM's functions that quantize tables and collectives."""
