"""The small modules and functions that FBGEMM puts around its operators."""
