"""`-p tests.sampling --cases N` runs at most N cases of each test, the same ones every time."""

import collections
import zlib

import pytest


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=1, help="the most cases of a test to run")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    taken, left_out = collections.Counter(), set()
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        taken[item.function] += 1
        if taken[item.function] > config.getoption("--cases"):
            left_out.add(item)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]
