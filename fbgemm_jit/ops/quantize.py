"""The Quantize family."""
