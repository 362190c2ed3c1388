"""Training runs that are measured in a fresh process each, and remembered between invocations."""

import json
import sys
import tempfile
import warnings
from itertools import pairwise
from pathlib import Path

from common import in_fresh_process, peak_memory, seconds
from sklearn.exceptions import ConvergenceWarning

import delm

VALIDATION_ROWS = 10_000


def measure(model, data, *, on="test", share=1.0):
    """Train on the first `share` of a set's training rows, from zarr, and score.

    With `on="validation"`, the last 10,000 training rows are set aside and scored instead.
    """
    load = getattr(delm.datasets, f"load_{data}")
    X, y = load()
    scored = load("test") if on == "test" else (X[-VALIDATION_ROWS:], y[-VALIDATION_ROWS:])
    n_rows = min(round(share * len(X)), len(X) - (on == "validation") * VALIDATION_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        delm.write_dataset(f"{folder}/train.zarr", X[:n_rows], y[:n_rows])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            took = seconds(lambda: model.fit(*delm.open_dataset(f"{folder}/train.zarr")))
    sizes = getattr(model, "hidden_layer_sizes", None) or [model.n_hidden_]
    widths = [model.n_features_in_, *sizes, len(model.classes_)]
    return {
        "accuracy": 100 * model.score(*scored),
        "seconds": took,
        "peak_gb": peak_memory() / 1e9,
        "network": "-".join(map(str, widths)),
        "parameters": sum((n_in + 1) * n_out for n_in, n_out in pairwise(widths)),
    }


class Runs:
    """Results in a JSON file, so that an interrupted benchmark goes on where it stopped."""

    def __init__(self, path):
        self._path = Path(path)
        self._results = json.loads(self._path.read_text()) if self._path.exists() else {}

    def __call__(self, model, data, **options):
        key = " ".join(f"{data} {model!r} {options or ''}".split())
        if key not in self._results:
            self._results[key] = in_fresh_process(measure, model, data, **options)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._results, indent=1))
            print(f"{key}: {self._results[key]['accuracy']:.2f}%", file=sys.stderr, flush=True)
        return self._results[key]
