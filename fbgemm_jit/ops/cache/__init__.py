"""The policy of a cache of rows, and FBGEMM's operators on such a cache."""
