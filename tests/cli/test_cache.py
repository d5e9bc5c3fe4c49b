import functools
import os
import time

import pytest
import torch

from fbgemm_jit.cache import LIBRARY_NAME, Entry, location
from fbgemm_jit.cli import main
from fbgemm_jit.jit import loader
from tests.jit.workers import command, look_up

OURS = f"torch-{torch.__version__}-linux-x86_64-avx2"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Four kernels of 1 MiB, named for the days since their last use. The newest is stale."""
    monkeypatch.setenv("FBGEMM_JIT_CACHE_DIR", str(tmp_path))
    for days, target in (
        (0, "torch-2.1.0-rc1-linux-x86_64-sm_90"),
        (1, OURS),
        (5, OURS),
        (9, OURS),
    ):
        entry = Entry.keyed(tmp_path / target, "lookup", {"days": days})
        with entry.lock(0), entry.publishing(label=f"day{days}") as folder:
            (folder / LIBRARY_NAME).write_bytes(bytes(2**20))
        for path in (entry.folder, *entry.folder.iterdir()):
            os.utime(path, (time.time() - days * 86400 - 60, time.time() - 30 * 86400))
    return tmp_path


def listed(capsys):
    capsys.readouterr()
    assert main(["cache", "list"]) == 0
    return sorted(word for word in capsys.readouterr().out.split() if word.startswith("day"))


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("--older-than 4d", "day0 day1"),
        ("--older-than 1.5h", "day0"),
        ("--max-size 3.5M", "day0 day1 day5"),
        ("--max-size 0", ""),
        ("--stale-torch", "day1 day5 day9"),
        ("--stale-torch --max-size 2500KiB", "day1 day5"),
        ("--max-size 0 --dry-run", "day0 day1 day5 day9"),
    ],
)
def test_prune(cache, capsys, options, left):
    assert len(listed(capsys)) == 4  # which must not count as a use
    assert main(["cache", "prune", *options.split()]) == 0
    assert listed(capsys) == left.split()


def test_prune_needs_to_be_told_what(cache, capsys):
    assert main(["cache", "prune"]) == 1
    for option in ("--older-than=30", "--older-than=-1d", "--older-than=6m", "--max-size=lots"):
        with pytest.raises(SystemExit):
            main(["cache", "prune", option])
    assert capsys.readouterr().err.count("write it as") == 4
    assert len(listed(capsys)) == 4


def test_clear_removes_all_that_is_ours_and_nothing_else(cache, tmp_path_factory):
    name, outside = f"lookup-{'a' * 24}", tmp_path_factory.mktemp("outside")
    foreign = [cache / "notes", cache / name / "x", cache / "torch-data" / name / "x"]
    foreign += [cache / OURS / "lookup-mine" / "x", cache / OURS / f"{name}.build-mine" / "x"]
    abandoned = [
        cache / OURS / f"{name}{part}" for part in (".log", ".lock", f".build-{'0' * 12}/x")
    ]
    for path in (*foreign, *abandoned, outside / name / "x"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    links = cache / "torch-2.2-linux-x86_64-avx2", cache / OURS / f"update-{'b' * 24}"
    for link in links:
        link.symlink_to(outside)
    assert main(["cache", "clear"]) == 0
    left = {os.path.join(top, file) for top, _, files in os.walk(cache) for file in files}
    assert left == set(map(str, foreign))
    assert (outside / name / "x").exists() and all(link.is_symlink() for link in links)
    assert not list(cache.glob("*sm_90"))


def test_clear_goes_past_what_is_read_only(cache, capsys, monkeypatch):
    monkeypatch.setattr(location, "is_writable", lambda folder: folder.name == OURS)
    assert main(["cache", "clear"]) == 1
    assert "left 1 kernel" in capsys.readouterr().err
    assert listed(capsys) == ["day0"]


def test_show(warm):
    status, listing = warm.start(command("cache", "list")).result()
    name = listing.splitlines()[1].split()[0]
    assert status == 0 and "generic" in listing and "1 kernel (" in listing
    for part in (name, "width=8"):
        status, shown = warm.start(command("cache", "show", part)).result()
        assert status == 0
        assert all(w in shown for w in ("== flags\n-O2", "Width<8, true>", ".log\n[1/2]"))
    worker = warm.start(command("cache", "show", "width=9"))
    assert worker.result() == (1, "") and "no kernel matches" in worker.lines()[0]


def test_show_takes_the_latest_that_matches(cache, capsys):
    assert main(["cache", "show", "avx2"]) == 0
    assert capsys.readouterr().out.startswith("The latest of 3 kernels that match:\nday1\n")


def test_a_build_that_is_running_is_left_alone(machine):
    builder = machine.start_stalled()
    status, output = machine.start(command("cache", "clear")).result()
    assert status == 0 and "left 1 being built" in output
    machine.compiler.stall.unlink()
    assert builder.result() == "right"


def cleared_at_the_worst_moments():
    provide = loader.Job.provide

    def provide_then_clear(job):
        entry, loader.Job.provide = provide(job), provide
        command("cache", "clear")()
        return entry

    loader.Job.provide = provide_then_clear
    look_up()
    command("cache", "clear")()
    return look_up()


def test_a_process_that_is_opening_or_using_a_kernel_goes_on(warm):
    worker = warm.start(cleared_at_the_worst_moments)
    assert worker.result() == "right"
    assert len(worker.lines()) == 1
    assert not list(warm.cache.iterdir())


def count_under_lock(cache, counter, rounds):
    entry = Entry.keyed(cache / OURS, "lookup", {})
    for _ in range(rounds):
        with entry.lock(60), entry.publishing() as folder:
            (folder / LIBRARY_NAME).write_bytes(b"code")
            counter.write_text(str(int(counter.read_text()) + 1))
        assert command("cache", "clear")()[0] == 0


def test_locks_hold_while_their_files_and_folders_come_and_go(machine):
    counter = machine.folder / "counter"
    counter.write_text("0")
    job = functools.partial(count_under_lock, machine.cache, counter, 60)
    for worker in [machine.start(job) for _ in range(4)]:
        worker.result()
    assert counter.read_text() == "240"
