"""How soon MLMO-ELM reaches the best accuracy of an MLPClassifier of the same shape, on OCR.

The last 10,000 training rows pick the MLP's best epoch, and the shortest schedule that matches it.
"""

import warnings

from common import machine, seconds
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import delm

SIZES = (200, 3000)
SCHEDULES = [(6, 1), (10, 1), (15, 1), (20, 2), (30, 4), (40, 9)]
PATIENCE = 10


def best_mlp(train, validation, test):
    """The validation accuracy, test accuracy, epochs and training time at its best epoch."""
    model = MLPClassifier(SIZES, random_state=0)
    epochs = []
    took = 0
    while len(epochs) < PATIENCE or max(epochs) in epochs[-PATIENCE:]:
        took += seconds(lambda: model.partial_fit(*train, classes=sorted(set(train[1]))))
        epochs.append((model.score(*validation), model.score(*test), len(epochs) + 1, took))
    return max(epochs)


def main():
    print(machine())
    warnings.simplefilter("ignore", ConvergenceWarning)
    (X, y), test = (
        (X.reshape(-1, 128).astype("f4"), y)
        for X, y in map(delm.datasets.load_ocr, ("train", "test"))
    )
    train, validation = (X[:-10_000], y[:-10_000]), (X[-10_000:], y[-10_000:])
    goal, on_test, n_epochs, peer = best_mlp(train, validation, test)
    print(f"MLP: {goal:.2%} (test {on_test:.2%}) after {n_epochs} epochs, {peer:.0f} s", flush=True)
    for schedule in SCHEDULES:
        model = delm.MLMOELMClassifier(
            SIZES, max_iter=schedule, early_stopping=False, alpha=0.4, label_alpha=1, random_state=0
        )
        took = seconds(lambda model=model: model.fit(*train))
        print(
            f"MLMO-ELM, {schedule} rounds: {(score := model.score(*validation)):.2%} (test "
            f"{model.score(*test):.2%}) in {took:.0f} s: {took / peer:.2f}x (target 0.5x)",
            flush=True,
        )
        if score >= goal:
            break


if __name__ == "__main__":
    main()
