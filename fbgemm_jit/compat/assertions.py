"""Checks that FBGEMM makes with `assert`, so that programs may catch an AssertionError."""


def expect(holds: bool, message: str) -> None:
    """Raises an AssertionError unless a condition holds, also under `python -O`."""
    if not holds:
        raise AssertionError(message)
