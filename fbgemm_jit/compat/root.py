"""What `fbgemm_gpu` itself holds."""

import torch

__all__ = ["__target__", "__variant__", "__version__", "open_source"]

# The release whose surface this is.
__version__ = "1.9.0"
__target__ = "default"
__variant__ = "cuda" if torch.version.cuda else "cpu"
open_source = True
