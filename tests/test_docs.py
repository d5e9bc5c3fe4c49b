"""The manual's Python runs as it stands, page by page, and its links lead somewhere."""

import functools
import importlib.util
import os
import re
from pathlib import Path

import pytest
import torch

import fbgemm_jit as fj
from tests.jit.workers import Worker

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def snippets(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))


def run_page(page, folder):
    os.chdir(folder)
    names = {"torch": torch, "fj": fj, "__name__": __name__}
    for number, code in enumerate(snippets(page)):
        (path := folder / f"{page.stem}-{number}.py").write_text(code, "utf-8")  # for TorchScript
        exec(compile(code, path, "exec"), names)
    return "ran"


@pytest.mark.parametrize("page", [*filter(snippets, PAGES)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    if "torchrec" in "".join(snippets(page)) and not importlib.util.find_spec("torchrec"):
        pytest.skip("needs TorchRec")
    (tmp_path / "stderr").touch()
    job = functools.partial(run_page, page, tmp_path)
    assert Worker(job, dict(os.environ), tmp_path / "stderr").result() == "ran"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
