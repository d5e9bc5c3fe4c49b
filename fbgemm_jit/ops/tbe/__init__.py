"""What FBGEMM's table-batched embeddings call around a lookup."""
