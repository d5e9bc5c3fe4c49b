"""The package, as a user would get it."""

import email
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest


@pytest.fixture(scope="module")
def tree(tmp_path_factory, pytestconfig):
    """A copy, since a build leaves files beside the sources."""
    root, copy = pytestconfig.rootpath, tmp_path_factory.mktemp("tree")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, copy)
    for name in ("fbgemm_jit", "tests", "examples"):
        shutil.copytree(root / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    return copy


@pytest.fixture(scope="module")
def wheel(tree):
    # By way of the source distribution, which must therefore be whole too.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=tree, check=True)
    (path,) = tree.glob("dist/*.whl")
    return path


@pytest.fixture
def unpacked(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def run(script, home, python=sys.executable, **environment):
    """Runs in an empty home, with the default cache folder, and decodes what the script prints."""
    home.mkdir(exist_ok=True)
    done = subprocess.run(
        [python, "-B", "-c", script],
        cwd=home,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_the_wheel_is_pure_python_with_the_stated_license_and_dependencies(wheel, unpacked):
    assert wheel.name.endswith("-py3-none-any.whl")
    (info,) = unpacked.glob("*.dist-info")
    metadata = email.message_from_bytes((info / "METADATA").read_bytes())
    assert metadata["License-Expression"] == "BSD-3-Clause"
    assert "Redistribution and use" in (info / "licenses" / "LICENSE").read_text()
    required = {line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line}
    assert required == {"torch>=2.4", "filelock>=3.30", "jinja2", "ninja", "platformdirs"}


def test_the_wheel_carries_every_file_of_the_package_and_nothing_else(tree, unpacked):
    assert [path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"] == [
        "fbgemm_jit"
    ]
    carried = files(unpacked / "fbgemm_jit")
    assert carried == files(tree / "fbgemm_jit")
    assert {".h", ".j2"} <= {path.suffix for path in carried}
    assert not {".so", ".o"} & {path.suffix for path in carried}


IMPORT = """
import json, os, sys, torch
effects, before = [], set(sys.modules)
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "subprocess.Popen", "os.system", "os.posix_spawn"):
        effects.append(f"{event} {arguments}")
sys.addaudithook(watch)
import fbgemm_jit
print(json.dumps([fbgemm_jit.__file__, effects, list(set(sys.modules) - before)]))
"""


def test_importing_compiles_nothing_writes_nothing_and_stays_light(unpacked):
    home = unpacked.parent / "home"
    (location, effects, modules), stderr = run(IMPORT, home, PYTHONPATH=str(unpacked))
    assert location.startswith(str(unpacked))
    assert effects == []
    assert stderr == ""
    assert not list(home.iterdir())
    assert "fbgemm_jit.jit" in modules
    slow = {"fbgemm_gpu", "filelock", "jinja2", "torch._dynamo", "torch.utils.cpp_extension"}
    assert not slow & {*modules}


TRAIN = """
import json, torch, fbgemm_jit as fj
tables = fj.TableBatchedEmbedding([fj.Table(3, 2)], fj.optim.SGD(lr=0.25))
tables.table_weights(0).fill_(1)
output = tables(torch.tensor([0, 2, 2]), torch.tensor([0, 3]))
output.sum().backward()
print(json.dumps([fj.__file__, output.tolist(), tables.table_weights(0).tolist()]))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_installed_outside_the_checkout_it_trains(form, tree, wheel, home, tmp_path):
    source = wheel if form == "wheel" else next(tree.glob("dist/*.tar.gz"))
    if form == "git":
        git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)
        source = f"git+{tree.as_uri()}"
    # The new environment borrows torch, pip and the rest from this one.
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env" / "bin" / "python"
    offline = (
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-compile",
    )
    subprocess.run([python, "-m", "pip", "install", *offline, source], cwd=home, check=True)
    assert "fbgemm_jit.cli import main" in (python.parent / "fbgemm-jit").read_text()

    before = files(site)
    (location, output, rows), _ = run(TRAIN, home, python)
    assert location.startswith(str(site))
    assert output == [[3, 3]]
    assert rows == [[0.75, 0.75], [1, 1], [0.5, 0.5]]
    assert len(list(home.glob("**/fbgemm_jit/*/*/kernel.so"))) == 2
    assert files(site) == before
