"""Hashed words and character n-grams."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from delm.layers.base import Extractor

# What is counted: words and their pairs, and runs of characters within words.
_TERMS = {"word": (1, 2), "char_wb": (3, 5)}


@dataclass(frozen=True, eq=False)
class HashedText(Extractor):
    """Counts each kind of term in `width` hashed columns, damps the counts, and adds the kinds."""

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
        return 10**7  # as long as Python takes over a sentence

    def check(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Any texts will do."""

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
