"""Time and memory of MLMO-ELM 2048-3000-4000-5 on generated data of NORB's shape. No accuracy."""

import tempfile
import warnings

import numpy as np
from common import machine, peak_memory, seconds
from sklearn.exceptions import ConvergenceWarning

import delm

N_ROWS, N_ROUNDS = 24_300, 2


def main():
    print(machine())
    rng = np.random.default_rng(0)
    y = rng.integers(5, size=N_ROWS)
    X = rng.integers(200, size=(N_ROWS, 2, 32, 32), dtype=np.uint8)
    X += rng.integers(8, size=(5, 2, 32, 32), dtype=np.uint8)[y]
    model = delm.MLMOELMClassifier(
        (3000, 4000),
        normalize_rows=True,
        whiten=True,
        max_iter=N_ROUNDS,
        random_state=0,
        verbose=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        delm.write_dataset(f"{folder}/rows.zarr", X, y)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            took = seconds(lambda: model.fit(*delm.open_dataset(f"{folder}/rows.zarr")))
    print(f"{N_ROUNDS} rounds a layer: {took:.0f} s, peak {peak_memory() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
