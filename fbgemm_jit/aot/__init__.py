"""Builds kernels ahead of time, for machines that will have no compiler."""
