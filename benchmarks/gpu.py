"""All the checks of the GPU path: its tests, its rounding, and its speed.

    python benchmarks/gpu.py [tests] [rounding] [floors] [fits]

Speed is measured against the card's own floor, and against NumPy on all of this machine's cores.
"""

import statistics
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import machine, report_ratio, seconds
from evaluation_floor import evaluations
from sklearn.datasets import make_friedman1

import delm
from delm.engine.executors import chosen_device
from delm.engine.passes import Engine
from delm.maths.devices import HOST
from delm.maths.symmetric import Symmetric

on_gpu = partial(delm.config, device="cuda")


def tests():
    command = [sys.executable, "-m", "pytest", "-q", "tests/engine/test_devices.py", "-k", "cuda"]
    subprocess.run([*command, "--numprocesses=4"], cwd=Path(__file__).parent.parent, check=True)


def rounding():
    """The precision guard supposes that an entry of HᵀH is off by about ε√(GᵢᵢGⱼⱼ)."""
    rng = np.random.default_rng(0)
    with on_gpu():
        devices = {"NumPy": HOST, "GPU": chosen_device()}
    for n_rows, n_units in [(4096, 500), (4096, 4000), (65_536, 4000)]:
        H = np.tanh(rng.standard_normal((n_rows, 3)) @ rng.standard_normal((3, n_units)))
        H = H.astype("f4")
        exact = H.astype(float).T @ H.astype(float)
        unit = np.finfo("f4").eps * np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))
        for name, device in devices.items():
            matrix = Symmetric(n_units, device)
            with device.computing():
                matrix.add_product(H)
            error = np.sqrt(np.mean(np.square((matrix.dense() - exact) / unit)))
            print(f"HᵀH of {n_rows:,} × {n_units:,}, {name}: off by {error:.2f} ε√(GᵢᵢGⱼⱼ)")


def card_floor(n_rows, n_inputs, n_units):
    """sgemm, ssyrk and dpotrf on arrays that are on the card. PyTorch has no ssyrk, so half of
    the rows go through a full product."""
    n_parts = -(-n_rows // 60_000)
    X = torch.randn(n_rows // n_parts, n_inputs, device="cuda")
    W = torch.randn(n_inputs, n_units, device="cuda")
    A = torch.eye(n_units, dtype=torch.float64, device="cuda") + 0.5

    def floor():
        for _ in range(n_parts):
            H = (X @ W)[: len(X) // 2]
            H.T @ H
        torch.linalg.cholesky(A)
        torch.cuda.synchronize()

    return floor


def floors():
    X, y = delm.datasets.load_mnist()
    shifted = np.concatenate([np.roll(X, (i // 4, i % 4), (1, 2)) for i in range(16)])
    with on_gpu():
        for rows, n_units in [(X, 4000), (X, 15_000), (shifted, 4000), (shifted, 15_000)]:
            model = delm.ELMClassifier(n_units, alpha=10, dtype="float32", verbose=False)
            fit = partial(model.fit, rows, np.resize(y, len(rows)))
            floor = card_floor(len(rows), X[0].size, n_units)
            report_ratio(f"ELM, {len(rows):,} rows, {n_units:,} units", fit, floor, 3, 1.3)
        with Engine(False) as engine:
            for name, evaluate, floor in evaluations(engine):
                report_ratio(f"MO-ELMAE evaluation, {name}", evaluate, floor, 9, 1.3)


def fits():
    mnist, ocr = (
        (load("train"), load("test")) for load in (delm.datasets.load_mnist, delm.datasets.load_ocr)
    )
    X, y = make_friedman1(2_050_000, noise=1, random_state=0)
    friedman = (X[50_000:].astype("f4"), y[50_000:]), (X[:50_000].astype("f4"), y[:50_000])
    for name, model, (train, test) in [
        ("MNIST", delm.ELMClassifier(4000), mnist),
        ("MNIST", delm.ELMClassifier(15_000), mnist),
        ("MNIST", delm.LRFELMClassifier(160, 7), mnist),
        ("MNIST", delm.FeedbackAlignmentClassifier(1000, max_iter=5), mnist),
        ("OCR", delm.MLMOELMClassifier((200, 3000)), ocr),
        ("Friedman", delm.ELMRegressor(5000), friedman),
    ]:
        print(name, model, end=": ")
        model.set_params(random_state=0, verbose=False)
        with on_gpu():
            own = statistics.median(seconds(partial(model.fit, *train)) for _ in range(3))
            score = model.score(*test)
        other = seconds(partial(model.fit, *train))
        print(
            f"GPU {own:.2f} s, score {score:.4f}; NumPy {other:.2f} s, score "
            f"{model.score(*test):.4f}; {other / own:.1f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; {machine()}")
    parts = {part.__name__: part for part in (tests, rounding, floors, fits)}
    for name in sys.argv[1:] or parts:
        parts[name]()
