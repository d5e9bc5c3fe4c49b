from tests.jit.conftest import _built, machine, public, warm  # noqa: F401
