def pytest_ignore_collect(config):
    """These need compilers and emulators that plain `pytest` does not ask for."""
    return not any("toolchains" in argument for argument in config.args) or None
