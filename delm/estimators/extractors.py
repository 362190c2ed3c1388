"""Frozen extractors of features from series, text and images."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sklearn.utils import Tags

from delm.compat import StrOptions
from delm.data.batch import Batch
from delm.data.extracted import as_rows
from delm.estimators.base import Estimator
from delm.estimators.parameters import COUNT, estimator, parameter
from delm.fitting.extracting import fit_extractor
from delm.fitting.recipe import Extraction, Recipe
from delm.layers import HashedText
from delm.methods.pretrained import OnnxNetwork
from delm.methods.random_layer import Identity
from delm.methods.rocket import RandomKernels

_OF_OTHER_MODELS = ("weight_scale", "normalize_rows", "whiten", "image_shape", "augment", "missing")


class _Extracting(Estimator):
    _only_extracts: ClassVar = True

    def _extraction(self) -> Extraction:
        raise NotImplementedError

    def _recipe(self) -> Recipe:
        if self.features is not None:
            raise ValueError(f"{type(self).__name__} reads the user's own rows, not features.")
        return Recipe([Identity()], extractor=self._extraction())

    def _unused(self) -> dict[str, str]:
        return dict.fromkeys(_OF_OTHER_MODELS, "to the model above these features")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Set the extractor up for rows like these. It reads at most a few of them.

        Parameters
        ----------
        X : array, list or data frame
        y : ignored
            But a column of X that it names is left out.

        Returns
        -------
        self
        """
        return self._adopt(fit_extractor(self._checked_recipe(), Batch.unlabelled(X, y)))


@estimator
class RocketFeatures(_Extracting):
    """Random convolution kernels over series, after MiniRocket and MultiRocket.

    X has the shape (cases, steps, channels), or (cases, steps) for one channel. For the layout of
    aeon and sktime, (cases, channels, steps), set `channels="first"`. Cases of unequal length are a
    list of arrays, or have NaN after their ends. `delm.windows` cuts one long series into cases.

    Pass it as any other estimator's `features`, to train and save the two as one model.

    Examples
    --------
    >>> import delm, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> periods = rng.choice([5, 7], 60)
    >>> X = np.sin(2 * np.pi * (np.arange(50) / periods[:, None] + rng.random((60, 1))))
    >>> model = delm.ELMClassifier(0, features=delm.RocketFeatures(1000), random_state=0)
    >>> model.fit(X[:40], periods[:40]).score(X[40:], periods[40:])
    1.0
    """

    n_features: int = parameter(COUNT, default=10_000, kw_only=False)

    def _extraction(self) -> Extraction:
        return RandomKernels(self.n_features, self.channels, self.standardize, self.random_state)


@dataclass(frozen=True)
class _Hashing(Extraction):
    n_features: int

    def fitted(self, X: Any, seed: int) -> HashedText:
        as_rows(X, "text")
        return HashedText(self.n_features)


@estimator
class TextFeatures(_Extracting):
    """Hashed words, pairs of words and character n-grams. It keeps no vocabulary.

    X is a list, a column or a lazy array of strings. A missing text counts as an empty one.
    Give it to one column of a table as `features={"column": TextFeatures()}`.

    Examples
    --------
    >>> import delm, pandas as pd
    >>> rows = pd.DataFrame({"remark": ["came late", "all fine"] * 20, "price": range(40)})
    >>> model = delm.ELMClassifier(features={"remark": delm.TextFeatures(64)}, random_state=0)
    >>> model.fit(rows, ["refund", "keep"] * 20).predict(rows[:2]).tolist()
    ['refund', 'keep']
    """

    n_features: int = parameter(COUNT, default=4096, kw_only=False)

    def _extraction(self) -> Extraction:
        return _Hashing(self.n_features)

    def _unused(self) -> dict[str, str]:
        return super()._unused() | {"standardize": "to the model above these features"}


@estimator
class PretrainedFeatures(_Extracting):
    """A frozen ONNX network over text, images or other arrays. It needs the `pretrained` extra.

    A network with a `tokenizer.json` beside it reads text: a list, a column or a lazy array of
    strings. Its features have unit length. Text beyond the network's limit of tokens is cut off,
    and a missing text counts as an empty one. A network with a `preprocessor_config.json` reads
    images: an array of bytes, or a column of encoded files or of paths. They are resized and scaled
    as that file says. Any other network gets X as it is.

    A fit runs the network once for each row. A saved model holds the network's place and its
    SHA-256, but not its weights, and refuses to run any other. If the network has moved, set
    `model` to its new place.

    Examples
    --------
    >>> import delm
    >>> features = delm.PretrainedFeatures("Xenova/all-MiniLM-L6-v2")
    >>> model = delm.ELMClassifier(features=features)
    >>> model.fit(["Where is my card?", "I lost my PIN"], ["card", "pin"])  # doctest: +SKIP
    """

    model: Any = parameter(str, os.PathLike, default="Xenova/all-MiniLM-L6-v2", kw_only=False)
    revision: str | None = parameter(None, str, default=None)
    output_name: str | None = parameter(None, str, default=None)
    token_pooling: str = parameter(StrOptions({"auto", "mean", "cls"}), default="auto")

    def _extraction(self) -> Extraction:
        settings = self.revision, self.output_name, self.token_pooling, self.channels
        return OnnxNetwork(self.model, *settings)

    def _unused(self) -> dict[str, str]:
        return super()._unused() | {"standardize": "to the model above these features"}

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        settings["parameters"]["model"] = os.fspath(self.model)
        return settings
