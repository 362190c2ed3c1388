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


def test_the_api_page_names_every_estimator():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text("utf-8")))
    assert {name for name in delm.__all__ if name[0].isupper()} <= named
