"""Validate class labels, and map each label to its index among the classes."""

import unicodedata
import warnings
from dataclasses import dataclass

import numpy as np

from delm.data.dataset import Block

Label = str | bytes | float
MOST_CLASSES = 10_000


def check_classes(classes: list[Label]) -> None:
    """Reject labels that look like a regression target: fractions, or too many classes."""
    fractions = [label for label in classes if isinstance(label, float) and not label.is_integer()]
    if fractions:
        raise ValueError(
            f"Unknown label type: continuous. y holds {fractions[0]}, which is not a class. "
            "Use a regressor, or convert the labels to text."
        )
    if len(classes) > MOST_CLASSES:
        raise ValueError(
            f"y has more than {MOST_CLASSES:,} classes, which is the limit. "
            "If y is numeric, use a regressor."
        )


def warn_of_spellings(classes: list[Label]) -> None:
    """Warn if two labels of several letters differ only in case, padding or a final full stop."""
    seen: dict[str, str] = {}
    for label in classes:
        if isinstance(label, str) and len(label) > 1:
            plain = unicodedata.normalize("NFKC", label).casefold().strip().removesuffix(".")
            if (other := seen.setdefault(plain, label)) != label:
                warnings.warn(
                    f"The labels {other!r} and {label!r} count as two classes. If they are one, "
                    "spell them alike.",
                    stacklevel=2,
                )
                return


def distinct_labels(labels: np.ndarray) -> np.ndarray:
    """Return the sorted unique labels, giving object-dtype numbers the dtype metrics expect."""
    try:
        # A set is quicker than sorting many objects.
        few = np.fromiter(set(labels.flat), object) if labels.dtype == object else labels
        distinct = np.unique(few)
    except TypeError:
        types = sorted({type(label).__name__ for label in labels})
        raise ValueError(
            f"Unknown label type: y mixes {' and '.join(types)}. Convert it to one type."
        ) from None
    is_boxed = distinct.dtype == object and all(
        isinstance(v, int | float | np.number | np.bool_) for v in distinct
    )
    plain = np.array(distinct.tolist()) if is_boxed and len(distinct) else distinct
    return plain if not is_boxed or plain.tolist() == distinct.tolist() else distinct


def factorised(labels: np.ndarray) -> np.ndarray:
    """Return each label's index among the sorted unique labels."""
    return class_codes(distinct_labels(labels), labels)


def class_codes(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's index in the sorted `classes`, or −1 for an unknown label."""
    distinct = distinct_labels(labels)
    if len(distinct) and _is_str_or_bytes(classes) != _is_str_or_bytes(distinct):
        spelt = [[str(label).lower() for label in each] for each in (classes, distinct)]
        if {*spelt[0], *spelt[1]} <= {"false", "true"}:  # text in one file, booleans in another
            codes = {word: i for i, word in enumerate(spelt[0])}
            return np.array([codes.get(str(label).lower(), -1) for label in labels], np.int32)
        raise ValueError(
            f"y holds labels such as {distinct[:1].tolist()[0]!r}, but the model's classes are "
            f"such as {classes[:1].tolist()[0]!r}. Convert y to their type."
        )
    places = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
    return np.where(classes[places] == labels, places, -1).astype(np.int32)


@dataclass(frozen=True, eq=False)
class RejectUnknownLabels:
    """A dataset step that raises an error, ending in `remedy`, for any label not in `classes`."""

    classes: np.ndarray
    remedy: str

    def __call__(self, block: Block) -> Block:
        unknown = block.y[class_codes(self.classes, block.y) < 0]
        if len(unknown):
            raise ValueError(
                f"y holds {unknown.tolist()[0]!r}, which is not one of the model's classes. "
                + self.remedy
            )
        return block


def _is_str_or_bytes(labels: np.ndarray) -> tuple[bool, bool]:
    return isinstance(labels[0], str), isinstance(labels[0], bytes)
