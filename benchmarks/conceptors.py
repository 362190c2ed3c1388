"""Jaeger's experiments over many seeds, and the reservoir against reservoirpy."""

import numpy as np
from common import machine, report_ratio
from scipy.interpolate import CubicSpline

import delm
from delm.conceptors import PatternMemory, RandomFeatureMemory, Reservoir

PUBLISHED_MSE = np.array([3.3e-5, 1.4e-5, 0.0040, 0.0019])
COMPARED_STEPS = 20


def patterns(seed, n_steps):
    """Two sines, a random 5-periodic pattern from −0.9 to 0.9, and a small variation of it."""
    rng, steps = np.random.default_rng(seed), np.arange(n_steps)
    cycle = rng.random(5)
    cycle = 1.8 * (cycle - cycle.min()) / np.ptp(cycle) - 0.9
    varied = cycle + 0.2 * rng.uniform(-1, 1, 5)
    sines = [np.sin(2 * np.pi * steps / period) for period in (8.8342522, 9.8342522)]
    return [*sines, cycle[steps % 5], varied[steps % 5]]


def recall_errors(memory, loaded):
    """Mean squared errors at the best phase, which is found to a twentieth of a step."""
    errors = []
    for i, pattern in enumerate(loaded):
        output = CubicSpline(np.arange(200), memory.recall(i, 200)[:, 0])
        steps = np.arange(10, 150, 0.05)[:, None] + np.arange(COMPARED_STEPS)
        errors.append(np.square(output(steps) - pattern[:COMPARED_STEPS]).mean(axis=1).min())
    return np.array(errors)


def recall(n_seeds=30):
    errors = []
    for seed in range(n_seeds):
        loaded = patterns(seed, 1500)
        errors.append(
            recall_errors(PatternMemory(washout=500, random_state=seed).fit(loaded), loaded)
        )
    medians = np.median(errors, axis=0)
    print(
        f"Recall, median MSE {medians}: {(medians / PUBLISHED_MSE).round(2)} of Jaeger's (target 2)"
    )

    errors = []
    for seed in range(n_seeds):
        loaded = patterns(seed, 2200)
        memory = RandomFeatureMemory(washout=200, random_state=seed).fit(loaded)
        errors.append(np.sqrt(recall_errors(memory, loaded) / np.var(loaded, axis=1)))
    print(
        f"Random features, median NRMSE {np.median(errors, axis=0).round(3)} (target 0.1); "
        f"all four are below it for {np.mean(np.max(errors, axis=1) < 0.1):.0%} of the seeds"
    )


def vowels(n_trials=50):
    (X, y), (X_test, y_test) = map(delm.datasets.load_japanese_vowels, ["train", "test"])
    low = np.vstack(X).min(axis=0)
    span = np.ptp(np.vstack(X), axis=0)
    X, X_test = ([(utterance - low) / span for utterance in part] for part in (X, X_test))
    reservoir = Reservoir(
        10, output="path", spectral_radius=1.2, weight_scale=0.2, bias_scale=1, standardize=False
    )
    for evidence, target in [("combined", 5.2), ("refined", 3.6)]:
        models = (
            delm.ConceptorClassifier(features=reservoir, evidence=evidence, random_state=seed)
            for seed in range(n_trials)
        )
        errors = [np.sum(model.fit(X, y).predict(X_test) != y_test) for model in models]
        print(f"Vowels, {evidence}: {np.mean(errors):.2f} ± {np.std(errors):.2f} (target {target})")


def speed():
    from reservoirpy.nodes import Reservoir as Peer

    X = np.random.default_rng(0).standard_normal((1000, 100, 12))
    own = Reservoir(200, density=0.1).fit(X)
    peer = Peer(200, sr=0.9, rc_connectivity=0.1)
    report_ratio(
        "1,000 sequences; floor: reservoirpy", lambda: own.transform(X), lambda: peer.run(X), 3, 0.5
    )


if __name__ == "__main__":
    print(machine())
    recall()
    vowels()
    speed()
