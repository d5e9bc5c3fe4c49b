"""FBGEMM's Python names and quirks, as adapters over the native modules.

Only `fbgemm_gpu.*`, which `fbgemm_jit.install()` provides, is public. The modules here use
`torch.ops.fbgemm_jit`, so they also work beside the FBGEMM wheel.
"""
