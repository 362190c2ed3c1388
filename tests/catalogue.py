"""A small one of every estimator, and settings to try them with."""

import numpy as np
from sklearn.base import clone, is_classifier
from stored.record import IMAGES, LABELS, Y

import delm
from delm import conceptors

_PAIRS = {
    "ELM": {"n_hidden": 12},
    "MLELM": {"hidden_layer_sizes": (5, 12)},
    "HELM": {"hidden_layer_sizes": (5, 12)},
    "MLMOELM": {"hidden_layer_sizes": (4, 6), "max_iter": 1},
    "LRFELM": {"n_filters": 2, "filter_size": 2},
    "FeedbackAlignment": {"hidden_layer_sizes": 6, "max_iter": 2},
}
_PAIRED = {stem + role for stem in _PAIRS for role in ("Classifier", "Regressor")}
_OTHERS = [
    delm.RandomFeatures(6),
    delm.ELMAutoencoder(4),
    delm.SparseELMAutoencoder(4, max_iter=20),
    delm.StackedELMAutoencoder((9, 4)),
    delm.MOELMAutoencoder(4, max_iter=1),
    delm.LRFFeatures(2, 2),
    delm.LRFAutoencoder(2, 2),
    delm.ConceptorClassifier(6),
    conceptors.ConceptorFilter(),
    conceptors.Reservoir(4, output="mean"),
    conceptors.EchoStateRegressor(4),
    conceptors.PatternMemory(6, washout=20),
    conceptors.RandomFeatureMemory(6, n_features=12, washout=20),
]
MODELS = {
    type(model).__name__: model.set_params(random_state=0)
    for model in [
        *(
            getattr(delm, stem + role)(**sizes)
            for stem, sizes in _PAIRS.items()
            for role in ("Classifier", "Regressor")
        ),
        *_OTHERS,
    ]
}
SETTINGS = {
    "defaults": {},
    "checkpoint": {},
    "fixed": {"alpha": 0.5},
    "keep_moments": {"keep_moments": True},
    "features": {"features": delm.RandomFeatures(8)},
    "whiten": {"whiten": True, "normalize_rows": True},
    "plain": {"standardize": False},
}
CASES = [
    (name, setting)
    for name, model in MODELS.items()
    for setting, parameters in SETTINGS.items()
    if name.endswith("Regressor") == (setting in ("defaults", "plain")) or name not in _PAIRED
    if set(parameters) <= set(model.get_params())
    and not name.startswith(("Echo", "Pattern", "RandomFeatureMemory"))
]


def targets(model):
    return LABELS if is_classifier(model) else Y


def fitted(name):
    model = clone(MODELS[name])
    if "Memory" in name:
        return model.fit([np.sin(np.arange(80) / 2)])
    return model.fit(IMAGES, IMAGES[:, ::-1] if "Echo" in name else targets(model))
