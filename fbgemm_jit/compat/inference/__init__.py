"""FBGEMM's n-bit module, and the converter that makes one."""
