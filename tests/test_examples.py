"""The notebooks, the job scripts and the README's code all run."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import table
from nbclient import NotebookClient

import delm

ROOT = Path(__file__).parent.parent


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train.zarr", "test.zarr"]):
        delm.write_dataset(name, *table(300, seed=seed)[:2])


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    notebook = NotebookClient(nbformat.read(path, as_version=4), timeout=300).execute()
    text = "".join(
        out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", [])
    )
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", text))) > 90


def test_training_job(datasets):
    command = [ROOT / "cluster/train.py", "train.zarr", "model.zarr", "--test", "test.zarr"]
    output = subprocess.check_output([sys.executable, *command, "--hidden", "4"], text=True)
    accuracy = delm.load("model.zarr").score(*delm.open_dataset("test.zarr"))
    assert f"Test accuracy: {accuracy:.2%}" in output
    job = [sys.executable, ROOT / "cluster/extract.py", "model.zarr", "test.zarr", "features.zarr"]
    subprocess.check_call([*job, "--workers", "1", "--checkpoint", "progress"])
    assert delm.open_dataset("features.zarr")[0].shape == (300, 4)


def test_readme(datasets):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    exec(code.replace("(200, 3000)", "(5, 7)"), {})
    assert delm.open_dataset("features.zarr")[0].shape == (300, 7)
