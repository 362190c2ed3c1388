"""Feedback alignment: its error, an epoch against scikit-learn's, and convolutions.

python benchmarks/feedback.py [dense] [mnist] [cifar10] [tuned]
"""

import sys
import warnings

import numpy as np
from common import machine, report_ratio, seconds
from runs import measure
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import delm

MODEL = delm.FeedbackAlignmentClassifier(1000, max_iter=20, early_stopping=False, verbose=False)
SMALL = {"convolutions": ((16, 3), (32, 3)), "hidden_layer_sizes": (200,), "max_iter": 5}
# These were chosen for plain feedback, on MNIST's validation rows.
TUNED = {
    "convolutions": ((20, 5), (50, 5)),
    "hidden_layer_sizes": (500,),
    "weight_scale": 1.4,
    "learning_rate": 1e-4,
    "batch_size": 50,
    "max_iter": 14,
}
CONVOLUTIONAL = {
    "mnist": ("mnist", SMALL, ["backprop", "sign", "plain", "direct"]),
    "cifar10": ("cifar10", SMALL, ["backprop", "sign", "plain", "direct"]),
    "tuned": ("mnist", TUNED, ["backprop", "sign", "plain"]),
}


def convolutions(data, settings, rules):
    for rule in rules:
        found = measure(clone(MODEL).set_params(feedback=rule, random_state=0, **settings), data)
        print(
            f"{data}, {rule}: error {100 - found['accuracy']:.2f}% in {found['seconds']:.0f} s",
            flush=True,
        )


def dense():
    (X, y) = delm.datasets.load_mnist()
    test = delm.datasets.load_mnist("test")

    def report(name, **settings):
        model = clone(MODEL).set_params(**settings)
        took = seconds(lambda: model.fit(X, y))
        print(
            f"{name}: error {1 - model.score(*test):.2%} (target 2.1%), {model.n_iter_} epochs in "
            f"{took:.0f} s, last angle {model.history_['alignment'][-1][0]:.0f}°",
            flush=True,
        )

    pixels = X.reshape(len(X), -1) / np.float32(255)
    own = clone(MODEL).set_params(max_iter=2)
    peer = MLPClassifier(1000, batch_size=200, max_iter=2)
    report_ratio(
        "two epochs; floor: MLPClassifier",
        lambda: own.fit(pixels, y),
        lambda: peer.fit(pixels, y),
        2,
        1,
    )
    for seed in range(3):
        report(f"seed {seed}", random_state=seed)
    report("seed 0, logistic units", random_state=0, activation="sigmoid", learning_rate=0.015)


if __name__ == "__main__":
    print(machine())
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name in sys.argv[1:] or ["dense", *CONVOLUTIONAL]:
        dense() if name == "dense" else convolutions(*CONVOLUTIONAL[name])
