"""Every exception that the package raises on purpose."""


class Error(Exception):
    """The base of this package's exceptions."""


class InputError(Error, ValueError, RuntimeError):
    """An argument or a setting is wrong. Nothing was changed."""


class BuildError(Error, RuntimeError):
    """A kernel could not be built or opened."""


class TraceError(Error, TypeError):
    """An optimizer does something that a fused kernel cannot express."""
