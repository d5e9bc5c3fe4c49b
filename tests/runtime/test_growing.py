"""Memory that grows in place, against a mock of the driver whose pages are really mapped."""

import gc
import itertools
import mmap
import os
import sys

import pytest
import torch

from fbgemm_jit.runtime import device_pages, growing, mapping
from fbgemm_jit.runtime.growing import GrowingMemory
from tests.keyed.support import assert_same_state, held, keyed, random_keys, step
from tests.runtime.mock_driver import OUT_OF_MEMORY, MockDriver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is used only on Linux")

CPU, GRANULE, LARGE, INVALID_VALUE = torch.device("cpu"), 1 << 16, 1 << 18, 1
ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mapping.NO_RESERVE


class MockPages(MockDriver):
    """A handle is a file in memory, full of sevens. Pages without access kill who touches them."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        # The sizes of reservations and of handles, and each mapping's size and handle.
        self.ranges, self.handles, self.mappings = {}, {}, {}
        self.most_bytes = self.most_addresses = 1 << 40
        self.misuses = []
        monkeypatch.setattr(device_pages, "ordinal_for", lambda device: 1)
        monkeypatch.setattr(growing, "_LEAST_IN_DEVICE_PAGES", LARGE)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: self.calls.append(("empty_cache",)))

    def names(self):
        return [call[0] for call in self.take()]

    def _answer(self, name, *arguments):
        try:
            return super()._answer(name, *arguments) or self._answer_for_pages(name, arguments) or 0
        except Exception as error:  # which ctypes would only print
            self.misuses.append((name, error))
            return INVALID_VALUE

    def _answer_for_pages(self, name, arguments):
        def map_at(address, size, access, flags, handle=-1):
            return mapping._call(
                "mmap", address, size, access, flags | 0x10 * bool(address), handle, 0
            )

        match name, arguments:
            case "cuMemGetAllocationGranularity", (granule, _, _):
                granule[0] = GRANULE
            case "cuMemAddressReserve", (address, size, _, hint, flags):
                assert not (size % GRANULE or hint or flags)
                if size > self.most_addresses:
                    return OUT_OF_MEMORY
                address[0] = map_at(None, size, 0, ANONYMOUS)
                self.ranges[address[0]] = size
            case "cuMemCreate", (handle, size, kind, flags):
                place = kind[0].location
                assert (size % GRANULE, flags, kind[0].type, place.type, place.id) == (
                    0,
                    0,
                    1,
                    1,
                    1,
                )
                if sum(self.handles.values()) + size > self.most_bytes:
                    return OUT_OF_MEMORY
                handle[0] = os.memfd_create("pages")
                self.handles[handle[0]] = os.write(handle[0], b"\7" * size)
            case "cuMemMap", (address, size, offset, handle, flags):
                assert any(0 <= address - at <= room - size for at, room in self.ranges.items())
                assert address not in self.mappings and self.handles[handle] == size
                assert not (offset or flags)
                self.mappings[map_at(address, size, 0, mmap.MAP_SHARED, handle)] = size, handle
            case "cuMemSetAccess", (address, size, access, count):
                place, (mapped, handle) = access[0].location, self.mappings[address]
                assert (mapped, count, access[0].flags, place.type, place.id) == (size, 1, 3, 1, 1)
                map_at(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, handle)
            case "cuMemUnmap", (address, size):
                assert self.mappings.pop(address)[0] == size
                map_at(address, size, 0, ANONYMOUS)
            case "cuMemRelease", (handle,):
                del self.handles[handle]
                os.close(handle)
            case "cuMemAddressFree", (address, size):
                assert self.ranges.pop(address) == size
                assert not any(0 <= at - address < size for at in self.mappings)
                mapping._call("munmap", address, size)
        return None


@pytest.fixture
def mock(monkeypatch):
    yield (mock := MockPages(monkeypatch))
    gc.collect()
    assert not (mock.misuses or mock.ranges or mock.handles or mock.mappings)


def grow_and_check(memory, size):
    old = memory.bytes.clone()
    memory.grow(size, len(old))
    assert len(memory.bytes) == size and memory.bytes[: len(old)].equal(old)
    assert not memory.bytes[len(old) :].any()
    memory.bytes.random_()


@pytest.mark.parametrize("most_addresses", [1 << 40, 100 * LARGE])
def test_a_gpu_holds_its_bytes_once(mock, most_addresses):
    memory, addresses, mock.most_addresses = GrowingMemory(CPU), set(), most_addresses
    for size in (1, 1000, LARGE - 1):
        grow_and_check(memory, size)
    assert not mock.take()
    for size in (LARGE + 1, LARGE + 2, 3 * LARGE, 30 * LARGE + 5, 41 * LARGE, 90 * LARGE):
        mock.most_bytes = size + GRANULE - 1
        grow_and_check(memory, size)
        addresses.add(memory.bytes.data_ptr())
    assert len(addresses) > 1 and len(mock.ranges) == 1 and "empty_cache" not in mock.names()


def test_pages_are_freed_after_their_last_tensor_and_kernel(mock):
    memory = GrowingMemory(CPU)
    grow_and_check(memory, LARGE)
    view = memory.bytes[5:]
    grow_and_check(memory, 40 * LARGE)
    expected = memory.bytes[5:LARGE].clone()
    mock.take()
    del memory
    assert mock.names()[0] == "cuCtxSynchronize" and view.equal(expected)
    mock.is_capturing = True
    del view
    assert not mock.take()
    mock.is_capturing = False
    GrowingMemory(CPU).grow(LARGE, 0)
    assert mock.names()[1:4] == ["cuCtxSynchronize", "cuMemUnmap", "cuMemAddressFree"]


def test_torch_is_asked_for_its_cache(mock, monkeypatch):
    memory, mock.most_bytes = GrowingMemory(CPU), 0
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: setattr(mock, "most_bytes", LARGE))
    grow_and_check(memory, LARGE)


@pytest.mark.parametrize(
    ("call", "first", "size"),
    [
        *itertools.product(["cuMemCreate", "cuMemMap", "cuMemSetAccess"], [9, LARGE], [2, 40]),
        ("cuMemAddressReserve", LARGE, 40),
    ],
)
def test_with_no_memory_nothing_changes(mock, call, first, size):
    grow_and_check(memory := GrowingMemory(CPU), first)
    before = memory.bytes.data_ptr(), memory.bytes.tolist(), dict(mock.handles)
    mock.refused.add(call)
    with pytest.raises(torch.cuda.OutOfMemoryError, match=f"no key was added.*{call}"):
        memory.grow(size * LARGE, first)
    assert mock.names().count("empty_cache") == 1
    assert (memory.bytes.data_ptr(), memory.bytes.tolist(), mock.handles) == before
    mock.refused.clear()
    grow_and_check(memory, size * LARGE)


def test_a_table_trains_in_such_pages(mock, monkeypatch):
    batches, tables = random_keys(60_000).split(20_000), keyed("cpu")
    step(tables, *batches[:2])
    mock.most_bytes = sum(mock.handles.values()) + 13 * GRANULE  # for some columns, but not all
    with pytest.raises(torch.cuda.OutOfMemoryError):
        step(tables, batches[2])
    assert len(held(tables)) == 40_000
    mock.most_bytes *= 10
    step(tables, batches[2])
    monkeypatch.setattr(device_pages, "ordinal_for", lambda device: None)
    step(twin := keyed("cpu"), *batches)
    assert_same_state(tables, twin)


def test_only_some_drivers_have_such_pages(monkeypatch):
    mock = MockDriver(monkeypatch)
    found = [device_pages.ordinal_for(torch.device(name)) for name in ("cpu", "cuda:0", "cuda")]
    mock.is_wsl = True
    assert found == [None, 0, 1] and device_pages.ordinal_for(torch.device("cuda")) is None
