"""A fitted network: its layers and the form of its rows, and nothing of how they were found."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import Any, Self

import numpy as np

from delm.data.axis_names import AxisNames
from delm.data.input_spec import InputSpec, check_shape
from delm.data.inputs import Task, as_y
from delm.data.xarray_layout import Grid
from delm.layers import (
    Chain,
    Clip,
    Effect,
    Layer,
    LinearPart,
    Offset,
    Output,
    Recurrent,
    TargetMeans,
)
from delm.maths.calibration import Calibration

_OPTIONAL = "linear", "added", "offsets", "constraints", "n_rows", "loss"


@dataclass(frozen=True)
class Network:
    """The layers from a user's row to the model's output.

    Attributes
    ----------
    preprocessing
        The layers ahead of the first hidden layer.
    hidden
        One chain per hidden layer: its scaling, then its units.
    readout, decoder
        From the last hidden layer to the targets, and back to the input, if the model has them.
    target_shape, target_labels
        One row of y as it was at `fit`, and the names of its columns.
    dtype
        The precision of `transform`'s output.
    seed
        What `random_state` came to.
    calibration
        For probabilities or intervals.
    origin
        If known, the training file's "targets", all its "columns", and its "spelling".
    uses_labels
        Whether any hidden layer or feature learned from labels. None if that was not stored.
    grid
        Where the features lay, if X was one of xarray's.
    clip
        It goes ahead of a table's layers in a prediction. Learning sees the rows as they are.
    linear
        A linear function of the first hidden layer's input, which adds to the readout's scores.
    added
        Layers of the encoded row whose outputs add to those scores too: interaction effects.
    offsets
        The layers that read the user's offset and exposure.
    constraints
        The direction of each column in which the scores are monotone.
    n_rows, loss
        The number of rows that the layers learned from, and the loss that was asked for, if known.
    mean_contributions
        What `explain` finds for each column on average, of shape (n_columns, n_outputs).
    """

    input_spec: InputSpec
    preprocessing: Chain
    hidden: list[Chain]
    readout: Any
    decoder: Chain
    target_shape: tuple[int, ...]
    target_labels: AxisNames | None
    dtype: str
    seed: int
    calibration: Calibration | None = None
    origin: dict[str, Any] | None = None
    uses_labels: bool | None = None
    grid: Grid | None = None
    clip: Clip | None = None
    linear: LinearPart | None = None
    added: tuple[Effect, ...] = ()
    offsets: tuple[Offset, ...] = ()
    constraints: dict[Any, int] = field(default_factory=dict)
    n_rows: int | None = None
    loss: str | None = None
    mean_contributions: np.ndarray | None = None

    def layers(self, n_hidden: int | None = None) -> Chain:
        """The layers up to a hidden layer, by default the last."""
        return sum(self.hidden[:n_hidden], start=self.preprocessing)

    def all_layers(self, n_hidden: int | None = None) -> Chain:
        """The same, after any extractors: all that the features depend on."""
        return *self.input_spec.extractors.values(), *self.layers(n_hidden)

    def output(self, units: Any = ()) -> Output:
        """Give the layer from a new row to its outputs, and the activations of those `units`."""
        clip = [self.clip] if self.clip and not self.linear else []  # which has limits of its own
        lower, hidden = (*clip, *self.preprocessing), sum(self.hidden, ())
        units = tuple(map(int, units))
        return Output(lower, hidden, self.readout, self.linear, self.added, units, self.offsets)

    def predicting_layers(self, units: Any = ()) -> Chain:
        """Give the same as a chain, whose layers can reuse their buffers if it has no branch."""
        output = self.output(units)
        has_branches = output.linear or output.added or output.units or output.offsets
        return (output,) if has_branches else (*output.lower, *output.hidden, output.readout)

    def covering(self, lowest: np.ndarray, highest: np.ndarray) -> Self:
        """Give the network that has also learned from rows with this range."""
        return replace(self, clip=self.clip.covering(lowest, highest)) if self.clip else self

    @property
    def has_target_means(self) -> bool:
        return isinstance(self.layers()[0], TargetMeans)

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The quantiles that it predicts, if they were given as a list."""
        return getattr(self.readout, "levels", None)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """One row of a regressor's predictions."""
        return (len(self.levels),) if self.levels else self.target_shape

    @property
    def widths(self) -> list[int]:
        return [chain[-1].shape[1] for chain in self.hidden]

    def open_targets(self, y: Any, task: Task, name: str = "y") -> Any:
        """Give new targets in the order and shape of those at `fit`."""
        y = as_y(self.target_labels.matched(y, name) if self.target_labels else y, task)
        if y is not None:
            check_shape(self.input_spec.owner, name, y.shape[1:], self.target_shape)
        return y

    def names(self) -> tuple[Any, ...]:
        """What gives the columns of X and y their meaning. Each part is None if it is not known."""
        encoding = self.input_spec.encoding
        return encoding and encoding.layout, self.input_spec.labels, self.target_labels

    def named_as(self, earlier: Self) -> Self:
        """Take the names of an earlier fit, which copies of its rows have lost."""
        input_spec = replace(self.input_spec, labels=earlier.input_spec.labels)
        return replace(
            self,
            input_spec=input_spec,
            target_labels=earlier.target_labels,
            origin=earlier.origin,
            grid=earlier.grid,
        )

    def stored(self) -> dict[str, Any]:
        input_spec, means = self.input_spec, self.mean_contributions
        return {
            "preprocessing": self.preprocessing,
            "hidden": self.hidden,
            "readout": self.readout,
            "decoder": self.decoder,
            "input_shape": input_spec.shape,
            "target_shape": self.target_shape,
            "dtype": self.dtype,
            "seed": self.seed,
            "calibration": self.calibration,
            "encoding": input_spec.encoding and input_spec.encoding.stored(),
            "origin": self.origin,
            "takes_sequences": input_spec.takes_sequences,
            **({"extractor": input_spec.extractor} if input_spec.extractor else {}),
            "input_labels": input_spec.labels and input_spec.labels.stored(),
            "target_labels": self.target_labels and self.target_labels.stored(),
            "uses_labels": self.uses_labels,
            "grid": self.grid and self.grid.stored(),
            "clip": self.clip,
            **{name: value for name in _OPTIONAL if (value := getattr(self, name))},
            **({} if means is None else {"mean_contributions": means}),
        }

    @classmethod
    def restored(cls, stored: dict[str, Any], owner: str) -> Self:
        """Rebuild a network. Raises `ValueError` if its parts do not fit each other."""
        rest = {name: value for name, value in stored.items() if name != "edition"}
        if encoding := rest.pop("encoding", None):
            from delm.tables.encoding import Encoding  # pandas is slow to import

            encoding = Encoding.restored(encoding)
            rest["preprocessing"] = tuple(
                _of_all_folds(each, encoding) for each in rest["preprocessing"]
            )
        inputs, targets = (rest.pop(f"{part}_labels", None) for part in ("input", "target"))
        shape = rest.pop("input_shape")
        takes_sequences = rest.pop("takes_sequences", False)
        labels, extractor = inputs and AxisNames(**inputs), rest.pop("extractor", None)
        input_spec = InputSpec(owner, shape, encoding, labels, takes_sequences, extractor)
        rest["grid"] = rest.get("grid") and Grid(**rest["grid"])
        network = cls(input_spec, target_labels=targets and AxisNames(**targets), **rest)
        network._check_widths()
        return network

    def _check_widths(self) -> None:
        first, *_ = layers = *filter(None, [self.clip]), *self.layers()
        width = (
            self.input_spec.encoding.width
            if self.input_spec.encoding
            else prod(self.input_spec.shape)
        )
        if isinstance(first, Recurrent):  # whose own width depends on the sequences' length
            ends = [(width, len(first.shift))]
            layers = layers[1:] if first.output == "states" else layers
            ends += (
                [(len(first.bias), self.readout.shape[0])] if self.readout and not layers else []
            )
        else:
            ends = [(width, first.shape[0])]
        if self.linear:
            ends.append((self.hidden[0][0].shape[0], self.linear.shape[0]))
            ends.append((self.linear.shape[1], self.readout.shape[1]))
        for layer in self.added:
            ends += [(width, layer.shape[0]), (layer.shape[1], self.readout.shape[1])]
        ends += [(width, layer.shape[0]) for layer in self.offsets]
        if self.input_spec.extractor:
            ends.append((self.input_spec.extractor.shape[1], width))
        for chain in ((*layers, self.readout), (*layers[-1:], *self.decoder)):
            present: list[Layer] = list(filter(None, chain))
            ends += [(lower.shape[1], upper.shape[0]) for lower, upper in pairwise(present)]
        for given, taken in ends:
            if given != taken:
                raise ValueError(f"a layer takes {taken} columns, but is given {given}")


def _of_all_folds(layer: Layer, encoding: Any) -> Layer:
    """Migrate target means that had a row for each fold, and gave new rows one by their hash."""
    if not isinstance(layer, TargetMeans) or len(layer.table) == (
        count := encoding.code_starts[-1]
    ):
        return layer
    return replace(layer, table=layer.table.reshape(count, 5, layer.table.shape[1]).mean(axis=1))
