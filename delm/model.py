"""`Network`: a fitted model's layers and its input format, independent of how it was trained."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from typing import Any, Self

import numpy as np

from delm.data.axis_names import AxisNames
from delm.data.input_spec import InputSpec, check_shape
from delm.data.inputs import Task, as_y
from delm.data.xarray_layout import Grid
from delm.input_types import ColumnName, Data, Json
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

# These fields are stored only if they are set.
_OPTIONAL = "linear", "added", "offsets", "constraints", "n_rows", "loss"


@dataclass(frozen=True)
class Network:
    """A fitted model: the layers from a user's row to the output, and what prediction needs.

    Attributes
    ----------
    preprocessing
        The layers before the first hidden layer.
    hidden
        A chain of layers for each hidden layer: its input scaling, and then its units.
    readout, decoder
        The layers from the last hidden layer to the targets, and back to the input, if any.
    target_shape, target_labels
        The shape of one row of y at `fit`, and the names of its columns.
    dtype
        The precision of `transform`'s output.
    seed
        The integer seed that was derived from `random_state`.
    calibration
        The parameters that turn scores into probabilities or prediction intervals.
    origin
        If it was fitted on a file: the file's "targets", "columns" and "spelling" (value formats).
    uses_labels
        Whether any hidden layer or feature was fitted on labels. None if that was not stored.
    grid
        For xarray input, the variables and dimensions that held the features.
    clip
        Limits each column of a table to about its training range, in prediction only.
    linear
        A linear function of the first hidden layer's input, which is added to the scores.
    added
        The interaction effects: layers of the encoded row whose outputs are added to the scores.
    offsets
        The layers that read the user's offset and exposure columns.
    constraints
        The direction, 1 or −1, of each column that has a monotonic constraint.
    n_rows, loss
        The number of rows that the layers were trained on, and the requested loss, if known.
    mean_contributions
        The mean uncentred Shapley values of the training rows, of shape (n_columns, n_outputs).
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
    origin: Json | None = None
    uses_labels: bool | None = None
    grid: Grid | None = None
    clip: Clip | None = None
    linear: LinearPart | None = None
    added: tuple[Effect, ...] = ()
    offsets: tuple[Offset, ...] = ()
    constraints: dict[ColumnName, int] = field(default_factory=dict)
    n_rows: int | None = None
    loss: str | None = None
    mean_contributions: np.ndarray | None = None

    def layers(self, n_hidden: int | None = None) -> Chain:
        """Return the preprocessing and the first `n_hidden` hidden layers, by default all."""
        return sum(self.hidden[:n_hidden], start=self.preprocessing)

    def all_layers(self, n_hidden: int | None = None) -> Chain:
        """Return the extractors and then `layers(n_hidden)`: all that the activations depend on."""
        return *self.input_spec.extractors.values(), *self.layers(n_hidden)

    def output(self, units: Iterable[int] = ()) -> Output:
        """Return the network as one layer, whose columns are the outputs and any hidden `units`."""
        clip = [self.clip] if self.clip and not self.linear else []  # `linear` clips for itself
        lower, hidden = (*clip, *self.preprocessing), sum(self.hidden, ())
        units = tuple(map(int, units))
        return Output(lower, hidden, self.readout, self.linear, self.added, units, self.offsets)

    def predicting_layers(self, units: Iterable[int] = ()) -> Chain:
        """Return `output(units)` as a chain: of separate layers if possible, to reuse buffers."""
        output = self.output(units)
        has_branches = output.linear or output.added or output.units or output.offsets
        return (output,) if has_branches else (*output.lower, *output.hidden, output.readout)

    def covering(self, lowest: np.ndarray, highest: np.ndarray) -> Self:
        """Return the network with its `clip` widened to cover these column minima and maxima."""
        return replace(self, clip=self.clip.covering(lowest, highest)) if self.clip else self

    @property
    def has_target_means(self) -> bool:
        return isinstance(self.layers()[0], TargetMeans)

    @property
    def levels(self) -> tuple[float, ...] | None:
        """The quantile levels that the network predicts, if they were given as a list."""
        return getattr(self.readout, "levels", None)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row of a regressor's predictions."""
        return (len(self.levels),) if self.levels else self.target_shape

    @property
    def widths(self) -> list[int]:
        return [chain[-1].shape[1] for chain in self.hidden]

    def open_targets(self, y: Data, task: Task, name: str = "y") -> Any:
        """Return new targets with their columns in the order of `fit`, and check their shape."""
        y = as_y(self.target_labels.matched(y, name) if self.target_labels else y, task)
        if y is not None:
            check_shape(self.input_spec.owner, name, y.shape[1:], self.target_shape)
        return y

    def names(self) -> tuple[object, ...]:
        """Return the table's layout, X's labels and y's labels, for comparing two networks."""
        encoding = self.input_spec.encoding
        return encoding and encoding.layout, self.input_spec.labels, self.target_labels

    def with_names_of(self, earlier: Self) -> Self:
        """Return the network with an earlier fit's column names, after a refit on unnamed rows."""
        input_spec = replace(self.input_spec, labels=earlier.input_spec.labels)
        return replace(
            self,
            input_spec=input_spec,
            target_labels=earlier.target_labels,
            origin=earlier.origin,
            grid=earlier.grid,
        )

    def stored(self) -> Json:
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
            **{name: getattr(self, name) for name in _OPTIONAL if getattr(self, name)},
            **({} if means is None else {"mean_contributions": means}),
        }

    @classmethod
    def restored(cls, stored: Json, owner: str) -> Self:
        """Rebuild a network from `stored()`. Raise `ValueError` if its layers' shapes disagree."""
        rest = dict(stored)
        if encoding := rest.pop("encoding", None):
            from delm.tables.encoding import Encoding  # pandas is slow to import

            encoding = Encoding.restored(encoding)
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
        """Raise `ValueError` unless every layer takes as many columns as it is given."""
        layers = *filter(None, [self.clip]), *self.layers()
        first, encoding = layers[0], self.input_spec.encoding
        width = encoding.width if encoding else prod(self.input_spec.shape)
        if isinstance(first, Recurrent):  # its shape depends on the length of the sequences
            ends = [(width, len(first.shift))]
            layers = layers[1:] if first.output == "states" else layers
            if self.readout and not layers:
                ends.append((len(first.bias), self.readout.shape[0]))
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
