"""FBGEMM's makers of batches, for tests and benchmarks."""
