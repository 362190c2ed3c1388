"""delm and its peers side by side. It prints a table of docs/benchmarks.md.

    python benchmarks/peers.py      # about 20 minutes on two cores; needs pip install ".[peers]"

Finished runs are kept in build/peers.json. Delete it to measure afresh.
"""

import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import Remembered, blas_floor, machine, peak_memory, seconds
from libraries import LIBRARIES, mlp

ROOT = Path(__file__).parent.parent
RUN = Remembered(ROOT / "build/peers.json")
# The data, and the rows and units to train.
MNIST, SHORT, TALL = ("mnist", 60_000, 4000), ("table", 100_000, 5000), ("table", 2_000_000, 5000)
TITLES = {MNIST: "MNIST", SHORT: "100,000 × 10", TALL: "2,000,000 × 10"}
SCORED_ROWS = {"mnist": 10_000, "table": 50_000}
SEARCH_ROWS, SEARCH_UNITS = 10_000, 1000
# Errors within this share of each other are the same.
AS_GOOD = {"mnist": 0.05, "table": 0.005}


def load(data, n_rows, on):
    """Training rows, then rows to score. Their targets have a column each."""
    if data == "table":
        from sklearn.datasets import make_friedman1

        seeds = (n_rows, 0), (SCORED_ROWS[data], 1 if on == "test" else 2)
        parts = [make_friedman1(size, noise=1, random_state=seed) for size, seed in seeds]
        return [(np.float32((X - 0.5) * 12**0.5), np.float32(y - 14)[:, None]) for X, y in parts]
    from delm.datasets import load_mnist

    X, y = load_mnist()
    scored = load_mnist("test") if on == "test" else (X[-10_000:], y[-10_000:])
    mean = X.mean(axis=0, dtype=np.float32)
    return [
        (((X - mean) / 66).reshape(len(X), -1), np.eye(10, dtype=np.float32)[y])
        for X, y in [(X[:n_rows], y[:n_rows]), scored]
    ]


def measure(library, train, scored, n_units, settings):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        fit, fitted = library(*train, folder, n_units, **settings), []
        took = seconds(lambda: fitted.append(fit()))
        peak = peak_memory()
        X, T = scored
        outputs = np.concatenate([fitted[0](X[i : i + 5000]) for i in range(0, len(X), 5000)])
    if T.shape[1] == 1:
        error = np.sqrt(np.mean(np.square(outputs.ravel() - T[:, 0])))
    else:
        error = 100 * np.mean(outputs.argmax(axis=1) != T.argmax(axis=1))
    return {"seconds": took, "peak_gb": peak / 1e9, "error": float(error)}


def best_settings(name, data):
    """On validation rows, for a smaller network. The search is not timed."""
    library, fixed, candidates = LIBRARIES[name]
    if data == "table" and ("single" in name or "Ridge" in name):
        # At full size a smaller alpha makes their float32 Cholesky fail, and the fallback is slow.
        candidates = [each for each in candidates if each["alpha"] >= 10]
    rows = load(data, SEARCH_ROWS, "validation")
    return fixed | min(
        candidates, key=lambda each: measure(library, *rows, SEARCH_UNITS, fixed | each)["error"]
    )


def trial(name, data, n_rows, n_units, settings):
    library = mlp if name == "MLP" else LIBRARIES[name][0]
    try:
        return measure(library, *load(data, n_rows, "test"), n_units, settings)
    except MemoryError:
        return None


def floor(data, n_rows, n_units):
    """It is timed on up to 100,000 rows, and scaled."""
    timed_rows = min(n_rows, 100_000)
    bare, solve = (blas_floor(n, 784 if data == "mnist" else 10, n_units) for n in (timed_rows, 1))
    solving = min(seconds(solve) for _ in range(2))
    return solving + (min(seconds(bare) for _ in range(2)) - solving) * n_rows / timed_rows


def run(name, task):
    return RUN(trial, name, *task, RUN(best_settings, name, task[0]))


def mlp_as_good_as(own, task):
    """The fewest epochs, of 1, 2, 4 and so on, that reach delm's error; or 16."""
    for epochs in (1, 2, 4, 8, 16):
        result = RUN(trial, "MLP", *task, {"max_iter": epochs, "width": (256,)})
        if reaches(result, own, task):
            break
    return {f"MLP of 256 units, {epochs} epoch{'s' * (epochs > 1)}": result}


def reaches(result, own, task):
    return result is not None and result["error"] <= (1 + AS_GOOD[task[0]]) * own["error"]


def compare():
    """The tall table leaves out the libraries that form HᵀH, since none can beat the floor."""
    results = {task: {name: run(name, task) for name in LIBRARIES} for task in (MNIST, SHORT)}
    results[TALL] = {name: run(name, TALL) for name in LIBRARIES if "delm" in name}
    for task in (MNIST, TALL):
        results[task] |= mlp_as_good_as(results[task]["delm, defaults"], task)
    return results


def table(results):
    lines = ["| Data | Library | Time | Against the floor | Peak memory | Test error |"]
    lines.append("| --- " * 6 + "|")
    for task, runs in results.items():
        bare = RUN(floor, *task)
        for name, result in runs.items():
            cells = ["", "", "H does not fit", ""]
            if result:
                cells = [
                    f"{result['seconds']:.1f} s",
                    f"{result['seconds'] / bare:.2f}×",
                    f"{result['peak_gb']:.1f} GB",
                    f"{result['error']:.2f}%" if task == MNIST else f"{result['error']:.3f}",
                ]
            lines.append("| " + " | ".join([TITLES[task], name, *cells]) + " |")
    return "\n".join(lines)


def main():
    print(machine())
    print(table(compare()))


if __name__ == "__main__":
    main()
