"""The notebooks and the job scripts run."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import require_hub, table
from nbclient import NotebookClient

import delm

ROOT = Path(__file__).parent.parent


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train.zarr", "test.zarr"]):
        delm.write_dataset(name, *table(300, seed=seed)[:2])


# For each notebook: what follows its cell of parameters, and what must hold at its end.
NOTEBOOKS = {
    "01": ("", "mlmo.score(test_images, test_labels) > 0.9"),
    "02": ("n_copies = 20", "model.score(test_images, test_labels) > 0.95"),
    "03": ("n_rows, n_rounds = 3000, 2", "max(scores, key=scores.get) == 'label'"),
    "04": ("", "accuracy > 0.95"),
    "05": ("", "(here.predict(X_test) == alone).all() and errors[0.99][-1] < errors[1][-1] / 3"),
    "06": ("", "model.score(*test) > 0.95"),
    "07": ("", "metrics['r2'] > 0.3 and abs(served - predicted) < 1e-6"),
    "08": ("", "0.5 < land_cover.notnull().mean() < 1 and len(np.unique(land_cover)) > 5"),
    "09": ("", "accuracy > 0.9"),
    "10": ("", "labels[:, 0].tolist() == ['card', 'transfer', 'balance']"),
    "11": ("", "(raised <= chances + 1e-12).all() and metrics['roc_auc'] > 0.85"),
    "12": ("", "deviances['with the tariff'] < deviances['tariff'] > deviances['network']"),
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebook(path, real_data):
    notebook, (smaller, outcome) = nbformat.read(path, as_version=4), NOTEBOOKS[path.name[:2]]
    assert "image/png" in str(notebook), "Store it with its plots."
    if "load_ocr" in str(notebook):
        real_data("ocr")
    for folder in re.findall(r'"(tables|long)/', "".join(cell.source for cell in notebook.cells)):
        real_data(folder)
    if "PretrainedFeatures" in str(notebook):
        require_hub()
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += f"\n{smaller}"
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {outcome}"))
    NotebookClient(notebook, timeout=300).execute()


@pytest.mark.slow
def test_training_job(datasets):
    command = [ROOT / "cluster/train.py", "train.zarr", "model.zarr", "--test", "test.zarr"]
    output = subprocess.check_output([sys.executable, *command, "--hidden", "4"], text=True)
    accuracy = delm.load("model.zarr").score(*delm.open_dataset("test.zarr"))
    assert f"Test accuracy: {accuracy:.2%}" in output
    job = [sys.executable, ROOT / "cluster/extract.py", "model.zarr", "test.zarr", "features.zarr"]
    subprocess.check_call([*job, "--workers", "1", "--checkpoint", "progress"])
    assert delm.open_dataset("features.zarr")[0].shape == (300, 4)
