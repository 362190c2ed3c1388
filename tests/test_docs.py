"""The manual's code runs as printed, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import fsspec
import pytest
from click.testing import CliRunner
from helpers import require_hub

import delm
from delm.cli import commands

ROOT = Path(__file__).parent.parent
MANUAL = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
PAGES = [*MANUAL, ROOT / "cluster/README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def blocks_of(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def use_bucket(request, monkeypatch):
    """Send s3:// to a server on loopback, in this process and in the workers that it starts."""
    for name, value in request.getfixturevalue("s3").storage_options.items():
        monkeypatch.setenv(f"FSSPEC_S3_{name.upper()}", value)
    monkeypatch.setitem(fsspec.config.conf, "s3", request.getfixturevalue("s3").storage_options)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "delm":
        result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    else:  # these are what runs the tests
        assert [program, arguments[0]] == ["python3", "run.py"]


@pytest.mark.parametrize("page", list(filter(blocks_of, MANUAL)), ids=lambda page: page.stem)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_code(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in blocks_of(page):
        if "s3://" in code:
            use_bucket(request, monkeypatch)
        if "PretrainedFeatures" in code:
            require_hub()
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                run_command(line)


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
