"""A folder of built libraries that many processes can share."""

from fbgemm_jit.cache.entry import LIBRARY_NAME, Entry

__all__ = ["LIBRARY_NAME", "Entry"]
