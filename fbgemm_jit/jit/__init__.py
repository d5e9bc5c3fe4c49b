"""From a variant to a C function that Python can call."""

from fbgemm_jit.jit.loader import Kernel, load
from fbgemm_jit.jit.needs import meet
from fbgemm_jit.jit.side_builds import expecting
from fbgemm_jit.jit.variant import Variant

__all__ = ["Kernel", "Variant", "expecting", "load", "meet"]
