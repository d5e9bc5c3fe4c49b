"""Checks that FBGEMM makes with `assert`, so that programs may catch an AssertionError."""


def expect(holds: bool, message: str) -> None:
    """Unlike the statement, it also runs under `python -O`."""
    if not holds:
        raise AssertionError(message)
