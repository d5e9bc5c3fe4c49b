"""Real processes that need a kernel, and a compiler whose timing a test controls."""

import contextlib
import functools
import importlib
import io
import multiprocessing
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch

import fbgemm_jit as fj
from fbgemm_jit.cli import main
from fbgemm_jit.jit import progress

PATIENCE = 120
NOBODY = 65534
ODD = "a b$c:d $é'表"

# The server imports torch once, and each worker is a fork of it that has loaded no kernel.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fbgemm_jit", "pytest", "jinja2", "setuptools"])


def look_up(dim=8):
    """Needs one kernel, and checks what it computes."""
    tables = fj.TableBatchedEmbedding([fj.Table(10, dim)])
    rows = tables.table_weights(0)
    output = tables(torch.tensor([1, 7, 4]), torch.tensor([0, 2, 3]))
    assert torch.equal(output, torch.stack([rows[1] + rows[7], rows[4]])), output
    return "right"


def attempt(job=look_up):
    try:
        return job()
    except fj.Error as error:
        return error


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the awaited event never came"
        time.sleep(0.02)


def is_running(pid):
    """A zombie is not: in a container there may be nothing to reap it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout.strip()
    return bool(state) and not state.startswith(b"Z")


class Worker:
    """Runs `job` in a process of its own. Its stderr is appended to a file."""

    def __init__(self, job, environment, stderr):
        self.stderr = stderr
        self._result, sender = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_work, args=(job, environment, stderr, sender))
        self.process.start()
        sender.close()

    def result(self):
        """What the job returned, or the error of this package that it raised."""
        assert self._result.poll(PATIENCE), f"the worker hangs: {self.lines()}"
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0, self.stderr.read_text()
        return self._result.recv()

    def lines(self):
        return self.stderr.read_text().splitlines()


def _work(job, environment, stderr, sender):
    os.dup2(os.open(stderr, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR counts
    progress.QUIET_SECONDS = PATIENCE  # or a busy machine would add lines
    sender.send(attempt(job))


class Compiler:
    """The real compiler behind a script that counts compilations, and stalls or fails on demand."""

    def __init__(self, folder):
        folder.mkdir()
        self.path = folder / "c++"
        self.stall, self.fail, self._pids = folder / "stall", folder / "fail", folder / "pids"
        self._pids.touch()
        self.path.write_text(
            f"""#!/bin/sh
            here=${{0%/*}}
            case "$*" in *" -c "*)
                echo $$ >> "$here/pids"
                while [ -e "$here/stall" ]; do sleep 0.05; done
                if [ -e "$here/fail" ]; then cat "$here/fail" >&2; exit 1; fi
            esac
            exec {shlex.quote(shutil.which("c++"))} "$@"
            """
        )
        self.path.chmod(0o755)

    def pids(self):
        """One for each compilation that has begun."""
        return self._pids.read_text().split()


class Machine:
    """An empty cache, a compiler, and the workers that use them."""

    def __init__(self, folder: Path):
        self.folder, self.cache = folder, folder / "cache"
        self.compiler = Compiler(folder / "compiler")
        self.environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith("FBGEMM_JIT_")},
            "CXX": str(self.compiler.path),
            "FBGEMM_JIT_CACHE_DIR": str(self.cache),
            "FBGEMM_JIT_ISA": "generic",  # the quickest to build
            "FBGEMM_JIT_SIDE_BUILDS": "0",
            "TMPDIR": str(folder),  # where a killed builder leaves its work
        }
        self._workers = []

    def start(self, job=look_up, stderr=None, **environment):
        stderr = self.folder / (stderr or f"stderr-{len(self._workers)}")
        stderr.touch()
        changed = {name: str(value) for name, value in environment.items()}
        self._workers.append(Worker(job, self.environment | changed, stderr))
        return self._workers[-1]

    def start_stalled(self, job=look_up, **options):
        """Returns once the worker holds the lock and its compiler is running."""
        self.compiler.stall.touch()
        worker = self.start(job, **options)
        wait_until(self.compiler.pids)
        return worker

    def close(self):
        self.compiler.stall.unlink(missing_ok=True)
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()


def command(*arguments):
    """A job that runs the command line. Gives its status and its output."""
    return functools.partial(_run_command, [*map(str, arguments)])


def _run_command(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def as_nobody(job, user=NOBODY, groups=()):
    """Under root, runs the job as another user. Python may lie where that user cannot read."""
    if os.geteuid() == 0:
        for name in (
            "platformdirs",
            "fcntl",
            "grp",
            "encodings.unicode_escape",
            "ninja",
            "torch.utils.cpp_extension",
        ):
            importlib.import_module(name)
        fj.optim.SGD(), fj.optim.RowwiseAdagrad()
        os.setgroups(groups), os.setgid(user), os.setuid(user)
    return job()
