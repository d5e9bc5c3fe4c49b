"""Writes a shared library with which a C++ program serves a model, with no Python."""

from fbgemm_jit.export.library import export_library

__all__ = ["export_library"]
