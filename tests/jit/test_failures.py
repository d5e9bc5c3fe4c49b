"""What a failed build says, and how the next one recovers."""

import functools
import re
from pathlib import Path

import pytest

import fbgemm_jit as fj
from tests.jit.workers import attempt, look_up


def explained(error):
    """The cause, the remedy and the log's text, from an error that has no other lines."""
    assert isinstance(error, fj.BuildError)
    form = r"cannot build lookup\(.*\n  cause: (.{1,400})\n  remedy: (.+)\n  log: (.+)"
    parts = re.fullmatch(form, str(error))
    assert parts, str(error)
    return parts[1], parts[2], Path(parts[3]).read_text()


def test_every_process_that_needed_the_kernel_gets_the_cause(machine):
    machine.compiler.fail.write_text("a note\nx.h:1: error: the cause\n" + "a detail\n" * 500)
    workers = [machine.start_stalled(), machine.start(), machine.start()]
    machine.compiler.stall.unlink()
    for worker in workers:
        cause, remedy, log = explained(worker.result())
        assert cause == "x.h:1: error: the cause"
        assert "CXX" in remedy
        assert "a detail\n" * 500 in log
        assert re.search(r"building lookup.* failed after \d+\.\d s$", worker.lines()[-1])
    assert not [path for path in machine.cache.glob("*/*") if path.is_dir()]


def fail_then_retry(compiler):
    first = attempt()
    compiler.fail.unlink()
    return first, look_up()


def test_the_same_process_can_retry_after_a_failed_build(machine):
    machine.compiler.fail.write_text("out of memory")
    error, retried = machine.start(functools.partial(fail_then_retry, machine.compiler)).result()
    assert explained(error)[0] == "out of memory"
    assert retried == "right"


@pytest.mark.parametrize(
    ("environment", "cause", "remedy"),
    [
        ({"CXX": "", "PATH": ""}, "'c++' was not found", "install"),
        ({"CXX": "no-such-compiler -O1"}, "'no-such-compiler' was not found", "CXX"),
        ({"CXX": "false"}, "printed nothing", "CXX"),
        ({"CXX": "true"}, "wrote no library", "CXX"),
        ({"FBGEMM_JIT_CXXFLAGS": "-Werror -fno-such-flag"}, "-fno-such-flag", "CXXFLAGS"),
        ({"FBGEMM_JIT_CXXFLAGS": "-lno_such_library"}, "no_such_library", "CXXFLAGS"),
        ({"FBGEMM_JIT_CXXFLAGS": "-Dfj_run=renamed"}, "does not open", "delete"),
    ],
)
def test_a_broken_toolchain_is_explained(machine, environment, cause, remedy):
    said_cause, said_remedy, log = explained(machine.start(**environment).result())
    assert cause in said_cause and "-std=" not in said_cause
    assert remedy in said_remedy
    assert said_cause in log


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FBGEMM_JIT_ISA", "mmx"),
        ("FBGEMM_JIT_TIMEOUT", "soon"),
        ("FBGEMM_JIT_TIMEOUT", "0"),
        ("FBGEMM_JIT_CXXFLAGS", "'-O1"),
        ("CXX", "'g++"),
    ],
)
def test_a_bad_setting_is_named(machine, name, value):
    error = machine.start(**{name: value}).result()
    assert isinstance(error, fj.InputError)
    assert str(error).startswith(name)


@pytest.mark.parametrize(
    ("name", "kept"), [("kernel.so", 0), ("kernel.so", 0.5), ("manifest.json", 0.5)]
)
def test_a_truncated_file_is_rebuilt(warm, name, kept):
    (path,) = warm.cache.glob(f"*/*/{name}")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    for builds in (1, 0):
        worker = warm.start()
        assert worker.result() == "right"
        assert len(worker.lines()) == builds
