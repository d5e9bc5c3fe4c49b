"""Rows that are on the disk are read together, and not one page at a time."""

import ctypes
import gc
import mmap
import os
import resource
import sys

import pytest
import torch

import fbgemm_jit as fj
from tests.embedding.file_support import one
from tests.embedding.support import assert_same_bits, raises
from tests.keyed.support import keyed, see

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or mmap.PAGESIZE != 4096, reason="counts Linux's pages of 4 KiB"
)

# Far more than a disk has in flight, each of which may still be a wait.
IDS = 1500


def evict(path):
    gc.collect()  # pages stay for as long as they are mapped
    with open(path) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reading(call):
    """Gives a call's result, how many pages it read from the disk, and how often it waited."""
    before, result = resource.getrusage(resource.RUSAGE_SELF), call()
    after = resource.getrusage(resource.RUSAGE_SELF)
    pages = (after.ru_inblock - before.ru_inblock) * 512 // mmap.PAGESIZE
    return result, pages, after.ru_majflt - before.ru_majflt


def read_together(call, least_pages):
    """Read in turn, each page would be a wait."""
    result, pages, waits = reading(call)
    assert pages >= least_pages and waits < pages / 3
    return result


@pytest.fixture
def path(tmp_path):
    (tmp_path / "probe").write_bytes(bytes(1 << 16))
    evict(tmp_path / "probe")
    if not reading((tmp_path / "probe").read_bytes)[1]:
        pytest.skip("the temporary folder is not on a disk")
    return tmp_path / "table"


def trained_far_apart(path, **options):
    """Gives a module whose trained rows are all on the disk, their ids, and what they look up."""
    ids, lengths = torch.randperm(IDS) * 4096, torch.ones(IDS, dtype=torch.int64)
    tables = one(path, 4096 * IDS, seed=1)
    tables(ids, lengths=lengths).sum().backward()
    expected = tables(ids, lengths=lengths).detach()
    tables.close()
    del tables
    evict(path)
    return one(path, 4096 * IDS, **options), ids, lengths, expected


@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_a_step_reads_rows_and_then_states_together(path, budget):
    tables, ids, lengths, expected = trained_far_apart(path, file_buffer_bytes=budget)
    output = read_together(lambda: tables(ids, lengths=lengths), IDS)
    assert_same_bits(output, expected)
    read_together(output.sum().backward, IDS)
    assert reading(lambda: tables(ids, lengths=lengths))[1] == 0


def test_new_rows_read_the_pages_that_they_share_together(path):
    tables, ids, lengths, expected = trained_far_apart(path)
    output = tables(ids + 256, lengths=lengths)  # the next block, which begins in the same page
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    _, pages, _ = reading(output.sum().backward)
    # The wait of a write is no page fault.
    waits = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before
    assert pages >= 2 * IDS and waits < pages / 2
    assert_same_bits(tables(ids, lengths=lengths), expected)


def test_a_write_back_reads_the_rows_that_it_replaces_together(path):
    tables, ids, lengths, _ = trained_far_apart(path, file_buffer_bytes=1 << 30)
    tables(ids, lengths=lengths).sum().backward()
    expected = tables(ids, lengths=lengths)
    evict(path)
    read_together(tables.close, 2 * IDS)
    assert_same_bits(one(path, 4096 * IDS)(ids, lengths=lengths), expected)


def test_prefetch_reads_all_of_a_long_run(path):
    rows = 1 << 20
    tables = one(path, rows)
    tables.table_weights(0), tables.close()
    del tables
    evict(path)
    tables, ids = one(path, rows), torch.arange(rows // 8, rows)
    pages = reading(lambda: tables.prefetch(ids, torch.tensor([0, len(ids)])))[1]
    assert pages >= 2 * 12 * len(ids) // mmap.PAGESIZE


def test_rows_that_are_not_filled_stay_out_of_memory(path):
    tables, ids, lengths, expected = trained_far_apart(path)
    both = torch.cat([ids, ids + 2048])
    output = read_together(lambda: tables(both, lengths=lengths.repeat(2)), IDS)
    assert_same_bits(output[:IDS], expected)
    rows, pages = tables._store.files.addresses[0].starts[0], (ctypes.c_uint8 * (12 * IDS))()
    size = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(rows), size, pages) == 0
    assert sum(page & 1 for page in pages) == IDS


def test_a_bad_batch_is_still_refused(path):
    tables, ids, lengths, _ = trained_far_apart(path)
    for bad in (-1, 4096 * IDS, 2**62):
        with raises(str(bad)):
            tables(torch.cat([ids, torch.full_like(ids, bad)]), lengths=lengths.repeat(2))
    with raises("offsets"):
        tables(ids, torch.tensor([0, 2**40]))


def test_keyed_tables_trained_and_served(path):
    keys, served_path = -torch.arange(330 * IDS), path.with_name("served")
    tables, wanted = keyed("cpu", path=path), keys[::330][torch.randperm(IDS)]
    see(tables, keys)
    expected = see(tables, wanted)
    served = fj.quantize(tables, "int8", paths={"user": served_path})
    specs, expected_served = served.tables, served(wanted)
    tables.close()
    del tables, served
    evict(path), evict(served_path)

    tables = keyed("cpu", path=path).eval()
    evict(path)  # opening reads the keys, and with them as many rows as the disk reads ahead
    assert_same_bits(read_together(lambda: tables(wanted), IDS / 2), expected)
    served = fj.QuantizedTableBatchedEmbedding(specs, pooling="none")
    # Most keys have a page of the index, and one of rows.
    assert_same_bits(read_together(lambda: served(wanted), IDS), expected_served)
