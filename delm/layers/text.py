"""Text features from hashed word and character n-grams."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import Extractor

# The n-gram range for each of scikit-learn's analysers: words, and characters within words.
_TERMS = {"word": (1, 2), "char_wb": (3, 5)}


@dataclass(frozen=True, eq=False)
class HashedText(Extractor):
    """Turns texts into `width` features by hashing their word and character n-grams.

    For each kind of n-gram, the counts are damped by asinh and L2-normalised. The two are summed.
    """

    kind = "hashed_text"
    schema: ClassVar = {"width": None}
    is_costly: ClassVar = True

    width: int

    @property
    def takes(self) -> str:
        return "text"

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.width

    @property
    def flops(self) -> int:
        return 10**7  # equivalent to the time that Python takes to hash a sentence

    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Do nothing, because every text is valid input."""

    def __call__(self, X: np.ndarray) -> np.ndarray:
        from sklearn.feature_extraction.text import HashingVectorizer
        from sklearn.preprocessing import normalize

        features = np.zeros((len(X), self.width), np.float32)
        for analyzer, lengths in _TERMS.items() if len(X) else ():
            hashing = HashingVectorizer(
                n_features=self.width, analyzer=analyzer, ngram_range=lengths, norm=None
            )
            counts = hashing.transform(X)
            counts.data = np.arcsinh(counts.data)
            features += normalize(counts).astype(np.float32).toarray()
        return features
