"""Extractors: estimators that turn series, text or images into features, and are not trained."""

import os
from dataclasses import dataclass
from typing import ClassVar, Self

from sklearn.utils import Tags

from delm.compat import StrOptions
from delm.data.batch import Batch
from delm.data.extracted import as_extractor_input
from delm.estimators.base import Estimator
from delm.estimators.parameters import COUNT, estimator, parameter
from delm.fitting.extracting import fit_extractor
from delm.fitting.recipe import ExtractorSpec, Recipe
from delm.input_types import Data, Json
from delm.layers import HashedText
from delm.methods.pretrained import OnnxNetwork
from delm.methods.random_layer import Identity
from delm.methods.rocket import RandomKernels

_IGNORED_BY_EXTRACTORS = (
    "weight_scale",
    "normalize_rows",
    "whiten",
    "image_shape",
    "augment",
    "missing",
)


class _Extracting(Estimator):
    """The base of the extractors. A subclass defines `_extraction` instead of `_recipe`."""

    _only_extracts: ClassVar = True
    _uses_standardize: ClassVar = False

    def _extraction(self) -> ExtractorSpec:
        raise NotImplementedError

    def _recipe(self) -> Recipe:
        if self.features is not None:
            raise ValueError(f"{type(self).__name__} reads the raw input. Set features=None.")
        return Recipe([Identity()], extractor=self._extraction())

    def _ignored_parameters(self) -> dict[str, str]:
        names = *_IGNORED_BY_EXTRACTORS, *(() if self._uses_standardize else ["standardize"])
        return dict.fromkeys(names, "to the model above these features")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Data, y: Data | None = None) -> Self:
        """Set up the extractor for rows like these. At most a small sample of them is read.

        Parameters
        ----------
        X : array, list or data frame
        y : ignored
            If y names a column of X, that column is left out.

        Returns
        -------
        self
        """
        return self._set_fitted(fit_extractor(self._checked_recipe(), Batch.unlabelled(X, y)))


@estimator
class RocketFeatures(_Extracting):
    """Features of time series from random convolution kernels, after MiniRocket and MultiRocket.

    X has the shape (n_series, n_steps, n_channels), or (n_series, n_steps) for one channel. For the
    layout of aeon and sktime, (n_series, n_channels, n_steps), set `channels="first"`. Pass series
    of unequal length as a list of arrays, or pad their ends with NaN. `delm.windows` cuts one long
    series into many.

    Pass it as another estimator's `features`, to fit and save the two as one model.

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

    _uses_standardize: ClassVar = True

    def _extraction(self) -> ExtractorSpec:
        return RandomKernels(self.n_features, self.channels, self.standardize, self.random_state)


@dataclass(frozen=True)
class _Hashing(ExtractorSpec):
    """Builds the `HashedText` layer of `TextFeatures`, after checking that X is text."""

    n_features: int

    def fitted(self, X: Data, seed: int) -> HashedText:
        as_extractor_input(X, "text")
        return HashedText(self.n_features)


@estimator
class TextFeatures(_Extracting):
    """Features of text from hashed words, word pairs and character n-grams, with no vocabulary.

    X is a list, a column or a lazy array of strings. A missing value counts as an empty string. To
    use it on one column of a table, pass `features={"column": TextFeatures()}` to a model.

    Examples
    --------
    >>> import delm, pandas as pd
    >>> rows = pd.DataFrame({"remark": ["came late", "all fine"] * 20, "price": range(40)})
    >>> model = delm.ELMClassifier(features={"remark": delm.TextFeatures(64)}, random_state=0)
    >>> model.fit(rows, ["refund", "keep"] * 20).predict(rows[:2]).tolist()
    ['refund', 'keep']
    """

    n_features: int = parameter(COUNT, default=4096, kw_only=False)

    def _extraction(self) -> ExtractorSpec:
        return _Hashing(self.n_features)


@estimator
class PretrainedFeatures(_Extracting):
    """Embeddings from a frozen, pretrained ONNX network. It needs the `pretrained` extra.

    The files beside the network decide what X is. With a `tokenizer.json`, X is text: a list, a
    column or a lazy array of strings. Text beyond the network's token limit is cut off, a missing
    value counts as an empty string, and the embeddings have unit length. With a
    `preprocessor_config.json`, X is images: an array of bytes, or a column of encoded files or of
    paths. They are resized and scaled as that file says. Any other network gets X unchanged.

    A fit runs the network once for each row. A saved model records the network's location and
    SHA-256, but not its weights, and raises an error if it finds a different network there. If the
    files have moved, set `model` to their new location.

    Examples
    --------
    >>> import delm
    >>> features = delm.PretrainedFeatures("Xenova/all-MiniLM-L6-v2")
    >>> model = delm.ELMClassifier(features=features)
    >>> model.fit(["Where is my card?", "I lost my PIN"], ["card", "pin"])  # doctest: +SKIP
    """

    model: str | os.PathLike[str] = parameter(
        str, os.PathLike, default="Xenova/all-MiniLM-L6-v2", kw_only=False
    )
    revision: str | None = parameter(None, str, default=None)
    output_name: str | None = parameter(None, str, default=None)
    token_pooling: str = parameter(StrOptions({"auto", "mean", "cls"}), default="auto")

    def _extraction(self) -> ExtractorSpec:
        settings = self.revision, self.output_name, self.token_pooling, self.channels
        return OnnxNetwork(self.model, *settings)

    def _settings(self) -> Json:
        settings = super()._settings()
        settings["parameters"]["model"] = os.fspath(self.model)
        return settings
