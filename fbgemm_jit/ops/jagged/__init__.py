"""The Jagged family: values in segments of unequal length."""
