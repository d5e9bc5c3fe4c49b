"""The Sparse family: scans, permutations, bucketizing and reordering of jagged features."""
