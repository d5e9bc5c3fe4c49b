"""Fused tables on two data-parallel ranks, beside a twin made of `nn.EmbeddingBag`."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.loops.rank_programs import NAMES
from tests.loops.ranks.support import RANKS


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """Runs all the selected scenarios, since starting the ranks takes longer than most of them."""
    folder = tmp_path_factory.mktemp("ranks")
    items = (item for item in request.session.items if item.path == request.path)
    chosen = {item.callspec.params["name"] for item in items}
    names = [name for name in NAMES if name in chosen]
    with contextlib.ExitStack() as stack:
        log, ranks = stack.enter_context((folder / "log").open("w")), []
        for rank in range(RANKS):
            command = [sys.executable, "-m", "tests.loops.rank_programs", str(rank), folder, *names]
            ranks.append(
                subprocess.Popen(command, cwd=request.config.rootpath, stdout=log, stderr=log)
            )
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in ranks:
                process.wait(timeout=600)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_on_two_ranks(folder, name):
    paths = [folder / f"{name}.{rank}.json" for rank in range(RANKS)]
    if not all(path.exists() for path in paths):
        pytest.fail(f"a rank did not finish:\n{(folder / 'log').read_text()[-3000:]}", False)
    if failures := [text for path in paths if (text := json.loads(path.read_text()))]:
        pytest.fail("\n".join(failures), pytrace=False)
