"""Replaces itself with the `fbgemm_gpu` that `fbgemm_jit.install()` provides."""

import importlib
import sys

import fbgemm_jit

# An import returns whatever `sys.modules` holds once this file has run.
del sys.modules[__name__]
fbgemm_jit.install()
importlib.import_module(__name__)
