"""Decides when a fused update is made, and keeps the rows' gradient until then."""

from fbgemm_jit.embedding.updates.hooks import install_hooks, once_imported, wrap_method
from fbgemm_jit.embedding.updates.updater import (
    MOST_PASSES_BEFORE_A_STEP,
    Settings,
    Updater,
    checked_mode,
)

__all__ = [
    "MOST_PASSES_BEFORE_A_STEP",
    "Settings",
    "Updater",
    "checked_mode",
    "install_hooks",
    "once_imported",
    "wrap_method",
]
