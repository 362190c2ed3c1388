"""Rerun the published ELM results, and print the tables of docs/benchmarks.md.

    python benchmarks/published.py                 # everything: about 90 minutes on two cores
    python benchmarks/published.py table terms     # some parts

Finished runs are kept in build/published.json. Delete it to measure afresh.
"""

import argparse
from pathlib import Path

import numpy as np
from common import machine
from runs import remembered_runs
from sklearn.base import clone

import delm

ROOT = Path(__file__).parent.parent

MLMO = delm.MLMOELMClassifier((200, 3000), start="random")
IMAGES = {"normalize_rows": True, "whiten": True}
# Nearly linear units span the strongest products of the inputs, but only float64 resolves those.
GENTLE = {"normalize_rows": True, "weight_scale": 0.25, "dtype": "float64"}
# Settings that differ from the defaults were chosen on validation rows; then all rows train.
BY_LBFGS = delm.MLMOELMClassifier(
    (200, 3000),
    encoder_alpha=(0.03, 0.003),
    label_alpha=1,
    alpha=0.4,
    max_iter=(40, 9),
    early_stopping=False,
    start="random",
)
# Data, method, model, seeds, and the published accuracy and training time.
TABLE = [
    ("ocr", "MLMO-ELM", BY_LBFGS, 3, "91.99 ± 0.06", "6,120 s"),
    (
        "ocr",
        "ML-ELM",
        delm.MLELMClassifier((100, 100, 15000), alpha=60),
        3,
        "90.31 ± 0.13",
        "216 s",
    ),
    ("ocr", "H-ELM", delm.HELMClassifier((200, 200, 15000), max_iter=6), 3, "90.16", "72 s"),
    (
        "mnist",
        "ML-ELM",
        delm.MLELMClassifier(
            (700, 700, 15000), encoder_alpha=(3e5, "auto", "auto"), alpha=3e-6, **GENTLE
        ),
        3,
        "99.03",
        "445 s",
    ),
    (
        "mnist",
        "H-ELM",
        delm.HELMClassifier((700, 700, 12000), max_iter=7, alpha=3e-5, **GENTLE),
        3,
        "99.13",
        "281 s",
    ),
]
NORB_TABLE = [
    (
        "norb",
        "MLMO-ELM",
        delm.MLMOELMClassifier((3000, 4000), **IMAGES),
        3,
        "92.98 ± 0.26",
        "20,808 s",
    ),
    (
        "norb",
        "ML-ELM",
        delm.MLELMClassifier((2000, 2000, 4000), **IMAGES),
        3,
        "89.54 ± 0.17",
        "72 s",
    ),
    ("norb", "H-ELM", delm.HELMClassifier((3000, 3000, 15000), **IMAGES), 3, "91.28", "180 s"),
]
AS_PRINTED = {
    "reconstruction_weight": 1,
    "distance_weight": 1,
    "label_weight": 1,
    "standardize": False,
    "encoder_bias": False,
    "early_stopping": False,
    "max_iter": (20, 5),
}
TERM_WEIGHTS = (1e-6, 1e-5, 1e-4)
SIZES = {
    "ELM": [delm.ELMClassifier(n, weights="gaussian") for n in (250, 1000, 3000, 6000)],
    "ML-ELM": [delm.MLELMClassifier((100, 100, n)) for n in (250, 1000, 3000, 6000)],
    "MLMO-ELM": [
        delm.MLMOELMClassifier(sizes, start="random")
        for sizes in ((50, 100), (100, 500), (200, 3000))
    ],
}


def variant(model, seed=0, **settings):
    return clone(model).set_params(random_state=seed, **settings)


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def table(run, rows=TABLE):
    print_header(
        "Data",
        "Method",
        "Network",
        "Parameters",
        "Published, %",
        "delm, %",
        "Seeds",
        "Published time",
        "delm time",
        "Peak memory",
    )
    for data, method, model, n_seeds, accuracy, time in rows:
        results = [run(variant(model, seed), data) for seed in range(n_seeds)]
        measured = {name: [result[name] for result in results] for name in results[0]}
        print_row(
            data.upper(),
            method,
            results[0]["network"],
            f"{results[0]['parameters']:,}",
            accuracy,
            f"{np.mean(measured['accuracy']):.2f} ± {np.std(measured['accuracy'], ddof=1):.2f}",
            str(n_seeds),
            time,
            f"{np.median(measured['seconds']):.0f} s",
            f"{max(measured['peak_gb']):.1f} GB",
        )


def norb(run):
    try:
        delm.datasets.load_norb()
    except OSError as error:
        print(f"\nNORB is not measured. {error}")
    else:
        table(run, NORB_TABLE)


def terms(run):
    """What each term is worth on OCR. A smaller network chooses its weight, on validation rows."""
    print_header(
        "Training rows", "Objective", "Test accuracy, %", "Time", "Validation accuracy by weight"
    )
    for rows, options in {"4,215": {"share": 0.1}, "42,152": {}}.items():

        def validate(options=options, **settings):
            small = variant(MLMO, hidden_layer_sizes=(100, 500), **settings)
            return run(small, "ocr", on="validation", **options)["accuracy"]

        objectives = {
            "equation 5 as printed": (AS_PRINTED, ""),
            "labels only (the default)": ({}, f"0: {validate():.2f}"),
        }
        for term in ("reconstruction", "distance"):
            scores = {weight: validate(**{f"{term}_weight": weight}) for weight in TERM_WEIGHTS}
            best = max(scores, key=scores.get)
            listed = ", ".join(f"{weight:.0e}: {score:.2f}" for weight, score in scores.items())
            objectives[f"labels + {best:.0e} × {term}"] = ({f"{term}_weight": best}, listed)
        for name, (settings, listed) in objectives.items():
            result = run(variant(MLMO, **settings), "ocr", **options)
            print_row(rows, name, f"{result['accuracy']:.2f}", f"{result['seconds']:.0f} s", listed)


def sizes(run):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (method, models), marker in zip(SIZES.items(), "os^", strict=True):
        results = [run(variant(model), "ocr") for model in models]
        points = [(result["parameters"], result["accuracy"]) for result in results]
        axes.semilogx(*zip(*points, strict=True), marker=marker, label=method)
    axes.set(xlabel="Parameters", ylabel="Test accuracy, %", title="OCR letters")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / "docs/accuracy-by-size.png", dpi=110)


PARTS = {part.__name__: part for part in (table, norb, terms, sizes)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    print(machine())
    run = remembered_runs("published")
    for name in names:
        PARTS[name](run)


if __name__ == "__main__":
    main()
