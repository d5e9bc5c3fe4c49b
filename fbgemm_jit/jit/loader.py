"""The life of a kernel: look, lock, look again, build, publish, open."""

import contextlib
import ctypes
import json
import platform
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fbgemm_jit import settings
from fbgemm_jit.cache import Entry, location, trust
from fbgemm_jit.errors import BuildError, InputError
from fbgemm_jit.jit import diagnosis, flags, side_builds
from fbgemm_jit.jit.build import build
from fbgemm_jit.jit.progress import announce
from fbgemm_jit.jit.source import Source
from fbgemm_jit.jit.target import Target, host_target
from fbgemm_jit.jit.toolchain import BuildFailure
from fbgemm_jit.jit.variant import Variant

# Takes its packed arguments and a place to describe a fault, and returns a status.
Kernel = Callable[[bytes | None, object], int]
Announce = Callable[[str], contextlib.AbstractContextManager[object]]

# A wait lasts this many time-outs, which is long enough for a live builder to give up first.
PATIENCE = 2.0
_WAS_REMOVED = re.compile("no such file|stale file handle", re.IGNORECASE)
_NEAR_MISS_KEYS = "torch", "platform", "architecture", "compiler", "flags", "files"


def load(variant: Variant, target: Target | None = None) -> Kernel:
    """Opens the variant's library, and builds it first if the cache lacks it."""
    job = Job(variant, target or host_target())
    with job.explaining():
        for _ in range(20):
            entry = job.provide()
            try:
                return open_kernel(entry)
            except BuildFailure as failure:
                if not _WAS_REMOVED.search(failure.cause):  # or it was pruned just then
                    raise
        return open_kernel(job.provide())


def open_kernel(entry: Entry) -> Kernel:
    """Opens the library of an intact entry, and gives its entry point."""
    try:
        return ctypes.CDLL(str(entry.library)).fj_run
    except (OSError, AttributeError) as error:
        remedy = f"delete {entry.folder}, or {diagnosis.CACHE_REMEDY}"
        raise BuildFailure(f"the library does not open: {error}", remedy) from None


def check_platform() -> None:
    if sys.platform == "win32":
        raise BuildFailure("fbgemm_jit cannot build kernels on Windows", "use WSL, Linux or macOS")


def cache_entry(variant: Variant, source: Source, target: Target, root: Path) -> Entry:
    """Gives a variant's place in the cache.

    The key asks no compiler and names no location, so a cache works wherever it is copied.
    """
    inputs = {
        **source.fingerprint(),
        "torch": [torch.__version__, torch.version.git_version],
        "platform": [sys.platform, platform.machine(), platform.libc_ver()[0]],
        "architecture": target.architecture,
        "flags": (*target.flags, *target.link_flags),
        "compiler": flags.compiler(),
    }
    return Entry.keyed(root / target.folder_name, variant.kernel, inputs)


class Job:
    """Sees to it that the cache has one variant for one target."""

    def __init__(self, variant: Variant, target: Target, announce: Announce = announce) -> None:
        self.variant, self.target, self.announce = variant, target, announce
        self.source = Source(variant, target.backend)
        self.label = f"{variant.label()} for {target.architecture}"
        self.has_built = False
        self._entry: Entry | None = None

    def provide(self, may_build: bool | None = None) -> Entry:
        """Gives the cache's intact entry, and builds it first if there is none."""
        check_platform()
        entry, is_intact = self._find()
        if is_intact:
            return entry
        if not (settings.may_compile() if may_build is None else may_build):
            raise BuildFailure(
                f"it is not in {entry.folder.parents[1]}, and FBGEMM_JIT_COMPILE is 0"
                f"{self._near_miss(entry)}",
                "build it ahead of time, with fbgemm_jit.prebuild or `fbgemm-jit build`",
            )
        self._entry = entry
        if not self._build_with_expected(entry):
            self._build_unless_built(entry)
        entry.check_trust()  # a file system may give what we make to someone else
        return entry

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns a failure within the block into a `BuildError` with a cause and a remedy."""
        try:
            yield
        except (BuildFailure, trust.Untrusted, OSError) as error:
            cause, remedy = diagnosis.explain(error)
        else:
            return
        entry = self._entry
        log = f"\n  log: {entry.log}" if entry and entry.note(f"{self.label}: {cause}\n") else ""
        raise BuildError(
            f"cannot build {self.label}\n  cause: {cause}\n  remedy: {remedy}{log}"
        ) from None

    def _find(self) -> tuple[Entry, bool]:
        """Gives the intact entry and True, or else the place to build it in and False."""
        for root in location.roots():
            entry = cache_entry(self.variant, self.source, self.target, root)
            if entry.is_intact():
                return entry, True
        return entry, False

    def _build_with_expected(self, entry: Entry) -> bool:
        """Builds this kernel beside those that are expected. Gives False if it must go alone."""
        others = [pair for pair in side_builds.expected() if pair != (self.variant, self.target)]
        with contextlib.ExitStack() as running:
            jobs = (Job(*pair, announce=contextlib.nullcontext) for pair in others)
            started = [build for job in jobs if (build := job._start_on_side(running))]
            if not started:
                return False
            try:
                self._build_unless_built(entry)
            except (BuildFailure, OSError) as error:
                if diagnosis.is_shortage(error):  # which the others may have caused
                    return False
                raise
            for each in started:
                each.finish()
        return True

    def _start_on_side(self, running: contextlib.ExitStack) -> side_builds.SideBuild | None:
        """Starts the build, unless it is done or under way. Leaving `running` stops it."""
        try:
            entry, is_intact = self._find()
            if is_intact:
                return None
            lock = running.enter_context(entry.lock(0))
        except (trust.Untrusted, OSError):  # as when another holds the lock
            return None
        if entry.is_intact():
            lock.close()
            return None

        def build_and_unlock() -> None:
            with lock:
                self._build(entry)

        build = side_builds.SideBuild(self.label, build_and_unlock)
        running.callback(build.stop)
        build.start()
        return build

    def _build_unless_built(self, entry: Entry) -> None:
        with self._lock(entry):
            if not entry.is_intact():
                self._build(entry)

    def _lock(self, entry: Entry) -> contextlib.AbstractContextManager[object]:
        """Takes an entry's lock, and waits for it if need be. After too long it goes on without."""
        with contextlib.suppress(TimeoutError):
            return entry.lock(0)
        waiting = self.announce(f"waiting for another build of {self.label}")
        with contextlib.suppress(TimeoutError), waiting:
            return entry.lock(PATIENCE * settings.build_timeout())
        return contextlib.nullcontext()  # its holder is stuck, or is a node that died

    def _build(self, entry: Entry) -> None:
        with (
            self.announce(f"building {self.label}"),
            entry.publishing(label=self.variant.label()) as folder,
            diagnosis.building_in(folder),
        ):
            try:
                build(self.source, self.target, folder, entry.note)
            except (BuildFailure, InputError, OSError):
                raise
            except Exception as error:
                entry.note(traceback.format_exc())
                raise BuildFailure(
                    f"torch.utils.cpp_extension failed: {error!r:.300}",
                    "check that torch and setuptools are installed whole",
                ) from error
        self.has_built = True

    def _near_miss(self, entry: Entry) -> str:
        """Tells how the same variant in the cache differs, which is the usual cause."""
        ours = json.loads(json.dumps(entry.inputs))
        misses = []
        for root in location.roots():
            for folder in sorted(root.glob(f"torch-*/{self.variant.kernel}-*/")):
                theirs = Entry(folder).manifest().get("inputs", {})
                keys = [key for key in _NEAR_MISS_KEYS if theirs.get(key) != ours[key]]
                if keys and theirs.get("variables") == ours["variables"]:
                    misses.append((keys, theirs))
        if not misses:
            return ""
        (key, *_), theirs = min(misses, key=lambda miss: len(miss[0]))
        if key == "files":
            return "; it is there for another release of fbgemm_jit"
        return f"; it is there for the {key} {theirs.get(key)!r}, not {ours[key]!r}"
