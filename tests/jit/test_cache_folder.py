"""Who may write to the cache, and what happens when nobody can."""

import functools
import os
import shutil
import subprocess
import sys

import pytest

import fbgemm_jit as fj
from tests.jit.workers import NOBODY, as_nobody, look_up


def under_umask(mask):
    os.umask(mask)
    return look_up()


def test_only_the_owner_can_write_whatever_the_umask(machine):
    job = functools.partial(under_umask, 0)
    assert machine.start(job, FBGEMM_JIT_CACHE_DIR=machine.cache / "deep").result() == "right"
    paths = [machine.cache, *machine.cache.rglob("*")]
    assert len(paths) > 10
    assert {path.stat().st_mode & 0o066 for path in paths} == {0o044}


@pytest.mark.parametrize("pattern", ["cache", "cache/*", "cache/*/*/", "cache/*/*/kernel.so"])
def test_a_cache_that_anyone_can_write_to_is_refused(warm, pattern):
    (path,) = warm.folder.glob(pattern)
    path.chmod(0o1777)
    error = warm.start().result()
    assert isinstance(error, fj.BuildError)
    assert f"any user can write to {path}," in str(error) and "chmod" in str(error)


def test_nothing_is_built_in_such_a_cache(machine):
    machine.cache.mkdir()
    machine.cache.chmod(0o777)
    assert "any user can write" in str(machine.start().result())
    assert not list(machine.cache.iterdir())


@pytest.fixture
def homeless(machine, public):
    """Starts a user who is not root, whose home is read-only."""
    (public / "home").mkdir(0o555)
    (public / "tmp").mkdir()
    (public / "tmp").chmod(0o1777)
    places = {"HOME": public / "home", "TMPDIR": public / "tmp", "XDG_CACHE_HOME": ""}
    job = functools.partial(as_nobody, look_up)
    return functools.partial(machine.start, job, FBGEMM_JIT_CACHE_DIR="", CXX="", **places)


def test_a_read_only_home(homeless, public):
    for builds in (1, 0):
        worker = homeless()
        assert worker.result() == "right"
        assert len(worker.lines()) == builds
    (spare,) = (public / "tmp").glob("fbgemm_jit-*")
    assert (spare.stat().st_uid, spare.stat().st_mode & 0o777) == (os.geteuid() or NOBODY, 0o700)


@pytest.mark.skipif(sys.platform != "linux", reason="the usual folder differs")
def test_a_read_only_home_serves_what_it_holds(homeless, public, _built):
    shutil.copytree(_built, public / "usual" / "fbgemm_jit")
    subprocess.run(["chmod", "-R", "a-w", public / "usual"], check=True)
    assert homeless(XDG_CACHE_HOME=public / "usual", PATH="").result() == "right"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_a_spare_folder_of_another_user_is_refused(homeless, public):
    (public / "tmp" / f"fbgemm_jit-{NOBODY}").mkdir()
    assert "belongs to another user" in str(homeless().result())


FILLS_THE_DISK = """
import os, pathlib, shutil
from tests.jit.workers import attempt, look_up
disk = pathlib.Path(os.environ["FBGEMM_JIT_CACHE_DIR"]).parent
for room in (0, 20_000, 100_000):
    (disk / "rest").write_bytes(b"")
    (disk / "rest").write_bytes(bytes(shutil.disk_usage(disk).free - room))
    error = str(attempt())
    assert "is full" in error and "prune" in error, error
    assert not list(disk.glob("cache/*/*/")), "a broken entry"
(disk / "rest").unlink()
print(look_up())
"""


def test_a_full_disk(machine, small_disk, pytestconfig):
    disk, on_it = small_disk
    environment = machine.environment | {"FBGEMM_JIT_CACHE_DIR": str(disk / "cache")}
    output = subprocess.check_output(
        [*on_it, sys.executable, "-c", FILLS_THE_DISK], env=environment, cwd=pytestconfig.rootpath
    )
    assert output == b"right\n"
