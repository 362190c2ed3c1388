"""Local receptive fields and shaped weights: accuracy, speed against PyTorch, and NORB's shape.

    python benchmarks/images.py [accuracy] [colour] [fashion] [wide] [filters] [speed] [norb]

Finished runs are kept in build/images.json. Delete it to measure afresh.
"""

import gzip
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import in_fresh_process, machine, peak_memory, report_ratio, seconds
from runs import remembered_runs
from sklearn.base import clone

import delm

RUN = remembered_runs("images")
LETTER = {"image_shape": (16, 8), "pool_stride": 2, "pool_padding": 1}
# The settings were chosen on validation rows.
MODELS = [
    (
        "mnist",
        "LRF-ELM",
        delm.LRFELMClassifier(
            64,
            7,
            6,
            padding=1,
            n_hidden=10_000,
            alpha=0.1,
            augment={"copies": 1, "shift": 1, "rotation": 10},
        ),
        99.3,
    ),
    (
        "ocr",
        "LRF-ELM",
        delm.LRFELMClassifier(96, 5, (6, 4), n_hidden=12_000, **LETTER),
        92.5,
    ),
    (
        "mnist",
        "Shaped weights",
        delm.ELMClassifier(
            8000,
            weights="masked-differences",
            activation="tanh",
            weight_scale=0.6,
            alpha=0.1,
            normalize_rows=True,
        ),
        98.8,
    ),
]


def seeds(model, data, **options):
    results = [
        RUN(clone(model).set_params(random_state=seed), data, **options) for seed in range(3)
    ]
    scores, times = ([result[name] for result in results] for name in ("accuracy", "seconds"))
    return f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}% in {np.median(times):.0f} s"


def accuracy():
    for data, name, model, target in MODELS:
        print(f"{data}, {name}: {seeds(model, data)} (target {target}%)", flush=True)


def colour():
    print(
        f"cifar10, defaults: {seeds(delm.LRFELMClassifier(), 'cifar10')} (target 65%)", flush=True
    )


def fashion():
    """Fashion-MNIST, from the folder fashion-mnist of DELM_DATA, and MNIST, with defaults."""

    def read(name, n_skipped):
        path = Path(os.environ["DELM_DATA"], "fashion-mnist", f"{name}-ubyte.gz")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=n_skipped)

    garments = [
        (read(f"{split}-images-idx3", 16).reshape(-1, 28, 28), read(f"{split}-labels-idx1", 8))
        for split in ("train", "t10k")
    ]
    digits = map(delm.datasets.load_mnist, ("train", "test"))
    for name, (train, test) in {"Fashion-MNIST": garments, "MNIST": digits}.items():
        model = delm.LRFELMClassifier(random_state=0)
        took = seconds(partial(model.fit, *train))
        print(f"{name}, defaults: {model.score(*test):.2%} in {took:.0f} s", flush=True)


def wide():
    model = delm.LRFELMClassifier(
        1536,
        6,
        13,
        pool_stride=7,
        padding=0,
        activation="relu",
        pooling="mean",
        augment={"copies": 2, "shift": 2, "flip": True},
        random_state=0,
    )
    found = RUN(model, "cifar10")
    print(
        f"cifar10, tuned: {found['accuracy']:.2f}% (target 76%) in {found['seconds']:.0f} s, "
        f"peak {found['peak_gb']:.1f} GB"
    )


def filters():
    (X, y), cut = delm.datasets.load_ocr(), -10_000
    for weights in ("orthogonal", "auto", "autoencoder"):
        model = delm.LRFELMClassifier(48, 5, (6, 4), n_hidden=2000, weights=weights, **LETTER)
        scores = [
            model.set_params(random_state=seed).fit(X[:cut], y[:cut]).score(X[cut:], y[cut:])
            for seed in range(3)
        ]
        print(f"ocr, {weights}: {np.mean(scores):.2%} ± {np.std(scores, ddof=1):.2%}")


def torch_features(X, bank, window, pooling, normalises):
    """Channels last, and batches that stay in cache, are PyTorch's fastest way."""
    import torch
    from torch.nn import functional

    last = {"memory_format": torch.channels_last}
    bank = torch.from_numpy(bank.transpose(0, 3, 1, 2).copy()).to(**last)
    bias = torch.zeros(len(bank), 1, 1)
    for batch in torch.from_numpy(X).split(16):
        maps = functional.conv2d(batch.to(**last), bank)
        if normalises:
            planes = torch.stack([batch.mean(1), batch.square().mean(1)], 1)
            means, squares = functional.avg_pool2d(planes, bank.shape[2:], 1).split(1, 1)
            maps.mul_((squares - means.square() + 0.01).rsqrt_()).add_(bias)
        if pooling == "max":
            functional.max_pool2d(maps.relu_(), *window)
        else:
            functional.avg_pool2d(maps.relu_().square_(), *window, divisor_override=1).sqrt_()


def speed():
    for shape, weights, (*sizes, stride) in [
        ((1, 28, 28), "orthogonal", (160, 7, 7, 3)),
        ((3, 32, 32), "orthogonal", (48, 5, 3, 2)),
        ((3, 32, 32), "patches", (48, 5, 3, 2)),  # which also normalises each patch
    ]:
        X = np.random.default_rng(0).random((2000, *shape), np.float32)
        for pooling in ("sqrt", "max"):
            own = delm.LRFFeatures(
                *sizes,
                pool_stride=stride,
                padding=0,
                activation="relu",
                pooling=pooling,
                pool_power=1,
                weights=weights,
            ).fit(X)
            window = sizes[2], stride
            peer = partial(
                torch_features, X, own.components_, window, pooling, weights == "patches"
            )
            peer()
            name = f"{shape}, {weights}, {pooling}; floor: PyTorch"
            report_ratio(name, partial(own.transform, X), peer, 7, 1.5)


def published_norb_network():
    rng = np.random.default_rng(0)
    X = rng.random((24_300, 2, 32, 32), np.float32)
    y = rng.integers(5, size=24_300)
    model = delm.LRFELMClassifier(
        48,
        4,
        7,
        padding=0,
        pool_stride=1,
        pool_padding=3,
        pool_power=1,
        weights="orthogonal",
        standardize=False,
        alpha=100,
    )
    took = seconds(lambda: model.fit(X, y))
    return f"{len(X):,} × {model.n_hidden_:,}: {took:.0f} s, peak {peak_memory() / 1e9:.1f} GB"


def norb():
    print(in_fresh_process(published_norb_network))


if __name__ == "__main__":
    print(machine())
    parts = {
        part.__name__: part for part in (accuracy, colour, fashion, wide, filters, speed, norb)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
