"""FBGEMM's split and dense modules."""
