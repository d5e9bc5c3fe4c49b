"""Benchmarks beside the FBGEMM wheel and torch. Run them with `python -m benchmarks`."""
