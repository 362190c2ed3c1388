"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import table
from sklearn.datasets import load_digits

import delm

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", ROOT / "cluster/README.md", *ROOT.glob("docs/*.md")])


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", sorted(filter(code_of, ROOT.glob("docs/*.md"))), ids=lambda page: page.stem
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _ = table()
    digits = load_digits()
    names = {
        "delm": delm,
        "np": np,
        "X": X,
        "y": y,
        "images": digits.images,
        "labels": digits.target,
    }
    for code in code_of(page):
        exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_names_all_that_is_public():
    named = set(re.findall(r"`(?:delm\.)?(\w+)`", (ROOT / "docs/api.md").read_text("utf-8")))
    for module in (delm, delm.conceptors, delm.datasets, delm.plotting):
        assert set(module.__all__) <= named
