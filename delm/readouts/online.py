"""Update a fitted ridge readout: `partial_fit`, `merge`, `forget` and `prune`."""

import threading
import warnings
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from delm.data.batch import Batch
from delm.data.columns import is_packed
from delm.data.dataset import Block, Dataset, prepare
from delm.data.input_spec import check_shape
from delm.data.inputs import Task, as_array, as_frame, as_labels, read_whole
from delm.engine.passes import Engine
from delm.fitting.dividing import out_of_fold_means
from delm.fitting.fit import fit
from delm.fitting.grouping import drop_groups
from delm.fitting.labels import RejectUnknownLabels
from delm.fitting.opening import fitted_task, open_batch, weighted
from delm.fitting.recipe import Recipe
from delm.fitting.reductions import Measure
from delm.fitting.results import Fitted
from delm.fitting.sampling import max_sample_rows
from delm.fitting.survey import with_numeric_y
from delm.fitting.weighting import ByAge
from delm.input_types import Data
from delm.layers import Chain
from delm.maths.moments import ColumnStatistics
from delm.model import Network
from delm.readouts import growth
from delm.readouts.learner import Learner
from delm.readouts.penalty import Penalty
from delm.readouts.stream import SMALL_BATCH, Stream
from delm.readouts.warm_up import WarmUp, copied

_MOST_RARE = 100_000  # the most rare new categories whose rows are counted between batches
_DECLARE = "Add it to classes=."
# `predict` may have to solve the readout first, and users call it from many threads.
_SOLVING = threading.RLock()


def require_additive(recipe: Recipe, action: str, adds_rows: bool = True) -> None:
    """Raise an error if `action`, which has only sums such as HᵀH, cannot honour the recipe."""
    ridge: Any = recipe.head
    if recipe.takes_sequences:
        raise ValueError(f"{action} does not take sequences. Give it the reservoir's output.")
    if recipe.augment:
        raise ValueError(f"{action} does not augment rows. Use fit, or set augment=None.")
    require_plain_ridge(recipe, action)
    if ridge.reweights:
        raise ValueError(
            f"{action} works on sums over the rows, and loss={ridge.loss.name!r} needs them again. "
            "Use fit, or loss='squared_error'."
        )
    if adds_rows and recipe.class_weight == "balanced":
        raise ValueError(
            f"class_weight='balanced' depends on all the rows, so {action} cannot keep it. "
            "Pass a dict, such as one made with sklearn.utils.compute_class_weight."
        )


def require_plain_ridge(recipe: Recipe, action: str) -> None:
    """Raise an error if the recipe has constraints, offsets or interactions that `action` drops."""
    names = [k for k in ("monotonic_cst", "offset", "exposure") if getattr(recipe, k) is not None]
    if recipe.interactions not in ("auto", ()):
        names.append("interactions")
    if names:
        raise ValueError(f"{action} solves a plain ridge, which cannot keep {names[0]}. Use fit.")


def learn_from(recipe: Recipe, fitted: Fitted | None, batch: Batch, classes: Data | None) -> Fitted:
    """Add a batch to the model. During warm-up, refit the layers whenever the rows have doubled."""
    require_additive(recipe, "partial_fit")
    declared = None if classes is None else np.asarray(as_labels(classes))
    if fitted is None:
        return _refitted(recipe, None, batch, declared)
    online, warm_up = Online(recipe, fitted), fitted.warm_up
    if warm_up and warm_up.is_due(len(batch), max_sample_rows(online.n_inputs)):
        return _refitted(recipe, online, batch, declared)
    kept = warm_up and copied(batch)
    online.add(batch, declared)
    if warm_up:
        warm_up.append(kept)
    return online.changed(warm_up)


def _refitted(
    recipe: Recipe, before: "Online | None", batch: Batch, declared: np.ndarray | None
) -> Fitted:
    """Fit from scratch on the warm-up rows plus `batch`, or on `batch` alone if it is too large."""
    ridge: Any = recipe.head
    ridge = replace(ridge, keeps_moments=True, solver="auto")
    warm_up = WarmUp()
    if before is not None:
        recipe = replace(recipe, random_state=before.fitted.network.seed)
        warm_up = before.fitted.warm_up
        with Engine(recipe.verbose) as engine:  # so that errors count rows within the batch
            before.stream.check(engine, before.new_rows(engine, batch, declared))
        if declared is not None or before.learner.has_declared_classes:
            declared = before.stream.all_classes(declared)
    limit = max_sample_rows(before.n_inputs if before else batch.width)
    is_unread = batch.is_lazy or (as_frame(batch.X) is None and is_packed(as_array(batch.X)))
    joins = len(batch) < limit or not is_unread
    rows = warm_up.joined(copied(batch)) if joins and warm_up.n_rows else batch
    is_last = len(rows) >= limit
    tunes_later = not (is_last or recipe.uses_labels or ridge.chooses_width)
    if tunes_later:
        # A placeholder: the learner tunes on first use.
        ridge = replace(ridge, penalty=Penalty(1.0))
    with warnings.catch_warnings(action=None if is_last else "ignore"):
        fitted = fit(replace(recipe, head=ridge), rows, is_partial=True)
    online = Online(recipe, fitted)
    if before is not None:
        fitted.network = fitted.network.with_names_of(before.fitted.network)
    learner, stream = online.learner, online.stream
    if tunes_later:
        learner.tuned_at = learner.solved_at = 0
    if tunes_later and stream.sample:  # with target encoding the sample is empty, as it would leak
        learner.calibrated_at, fitted.network = 0, replace(fitted.network, calibration=None)
    if warm_up.n_rows and not joins:
        with warnings.catch_warnings(action="ignore"):  # these rows have had their warnings already
            earlier, seen = online.summary(warm_up.joined())
        fitted.network = fitted.network.covering(seen.minimum, seen.maximum)
        earlier.fade(recipe.forgetting_factor ** len(batch))
        stream.merge(earlier)
    if stream.classes is not None and is_last and recipe.uses_labels and len(stream.classes) < 2:
        raise ValueError(
            f"The hidden layers learn from the labels of the first {len(rows):,} rows, which are "
            f"all {stream.classes.tolist()[0]!r}. Shuffle the rows, or first fit a sample with "
            "keep_moments=True."
        )
    if declared is not None and stream.classes is not None:
        RejectUnknownLabels(np.unique(declared), _DECLARE)(Block(np.empty(0), stream.classes))
        stream.declare(declared)
        learner.has_declared_classes, learner.solved_at = True, 0
    depends_on_rows = any(trainer.depends_on_rows(recipe) for trainer in recipe.trainers) or any(
        (recipe.whiten, recipe.features, ridge.chooses_width, fitted.network.input_spec.encoding)
    )
    return online.changed(
        WarmUp([copied(rows)], len(rows), len(rows)) if depends_on_rows and not is_last else None
    )


@dataclass
class Online:
    """The operations on a fitted model that keeps its moments (HᵀH and HᵀT) to go on learning."""

    recipe: Recipe
    fitted: Fitted

    @property
    def learner(self) -> Learner:
        learner: Learner = self.fitted.learner
        return learner

    @property
    def stream(self) -> Stream:
        return self.learner.stream

    @property
    def n_inputs(self) -> int:
        return prod(self.fitted.network.input_spec.shape)

    @property
    def _task(self) -> Task:
        return fitted_task(self.recipe, self.fitted.network)

    def add(self, batch: Batch, declared: np.ndarray | None) -> None:
        """Add a batch to the sums, such as HᵀH. `declared` is `partial_fit`'s `classes`."""
        stream, factor, learner = self.stream, self.recipe.forgetting_factor, self.learner
        is_large = batch.is_lazy or len(batch) > SMALL_BATCH
        with Engine(self.recipe.verbose) if is_large else nullcontext() as engine:
            network, rare = self._grown(engine, batch)
            grown = Online(self.recipe, replace(self.fitted, network=network))
            rows = grown.new_rows(engine, batch, declared)
            if engine:
                added, seen = self._summary_of(engine, rows, network.layers())
                network = network.covering(seen.minimum, seen.maximum)
                stream.declare(stream.all_classes(added.classes))
                stream.fade(factor**rows.n_rows)
                stream.merge(added)
            else:
                block = prepare(read_whole(rows), with_numeric_y(rows, stream.task).steps)
                stream.add_block(block, network.layers(), ByAge(factor, rows.n_rows))
                if len(block):
                    network = network.covering(block.X.min(axis=0), block.X.max(axis=0))
        if network.input_spec is not self.fitted.network.input_spec:
            features = network.input_spec.encoding.features  # type: ignore[union-attr]
            learner.has_regrouped |= bool(learner.rare) or any(each.is_open for each in features)
        self.fitted.network, learner.rare = network, rare
        if declared is not None and stream.task == "classification":
            stream.declare(declared)
            self.learner.has_declared_classes = True

    def _grown(
        self, engine: Engine | None, batch: Batch
    ) -> tuple[Network, Counter[growth.Category]]:
        """Return the network extended to the batch's new inputs, and the still rare categories."""
        network = self.fitted.network
        rare = self.learner.rare + growth.unknown_categories(engine, network, batch.X)
        named = growth.common_categories(network, rare)
        network = growth.with_categories(network, named)
        scaling = growth.column_scaler(network)
        if scaling and not scaling.factor.all():
            # Adding the rows will repeat any warnings.
            with warnings.catch_warnings(action="ignore"):
                rows = open_batch(engine, network, self._task, batch)
                if engine:
                    seen = engine.reduce(rows, Measure(rows.width), None)
                else:
                    block = prepare(read_whole(rows), rows.steps)
                    seen = ColumnStatistics(rows.width)
                    seen.add(block.X, block.weights)
            encoding = network.input_spec.encoding
            width = len(encoding.output_names) if encoding else None
            factors = growth.factors_for(scaling, seen.minimum[:width], seen.maximum[:width])
            network = growth.with_factors(network, factors)
        kept = (item for item in rare.most_common(_MOST_RARE) if item[0] not in named)
        return network, Counter(dict(kept))

    def merge(self, other: Fitted) -> None:
        mine, theirs = growth.align_inputs(self.fitted.network, other.network)
        layers = mine.all_layers(), theirs.all_layers()
        if len(layers[0]) != len(layers[1]) or not all(map(lambda a, b: a.equals(b), *layers)):
            raise ValueError(
                "The models have different hidden layers, so their readouts cannot be combined. "
                "Start one from the other's empty_copy() and train it with partial_fit "
                "(delm fit --layers-from), or give two ELMs one random_state and standardize=False."
            )
        if any(a and b and a != b for a, b in zip(mine.names(), theirs.names(), strict=True)):
            raise ValueError(
                "The models have different columns or categories, or have their targets in "
                "another order. Start one from the other's empty_copy() (delm fit --layers-from)."
            )
        check_shape(self.recipe.name, "y", theirs.target_shape, mine.target_shape)
        self.stream.merge(other.learner.stream)
        if (
            theirs.input_spec is not other.network.input_spec
            or mine.input_spec is not self.fitted.network.input_spec
        ):
            self.stream.sample.clear()  # the sampled rows lack the new columns
        self.learner.has_regrouped |= other.learner.has_regrouped
        self.learner.tuned_at = self.learner.calibrated_at = 0
        if theirs.clip:
            mine = mine.covering(theirs.clip.lowest, theirs.clip.highest)
        self.fitted.network = replace(
            mine, clip=theirs.clip and mine.clip, calibration=mine.calibration or theirs.calibration
        )
        self.changed()

    def forget(self, batch: Batch) -> None:
        if self.recipe.forgetting_factor < 1:
            raise ValueError(
                "With a forgetting_factor, a row's weight depends on its age, so forget cannot "
                "remove it exactly. Use forgetting_factor=1."
            )
        if self.fitted.network.has_target_means or self.learner.has_regrouped:
            raise ValueError(
                "These rows were learned with other target means or categories than new rows get, "
                "so forget cannot remove them exactly. Fit again without them."
            )
        self.refresh()
        declared = self.stream.classes if self.learner.has_declared_classes else None
        self.stream.remove(self.summary(batch)[0])
        self.stream.declare(declared)
        self.learner.tuned_at, self.learner.calibrated_at = self.stream.n_changes, 0
        self.changed()

    def empty_copy(self) -> Fitted:
        """Return a copy of the model that keeps the hidden layers and has an untrained readout.

        This is `empty_copy`. Unlike the other operations, it works without `keep_moments=True`.
        """
        fitted, (*lower, last) = self.fitted, self.fitted.network.hidden
        hidden = [*lower, tuple(layer.in_float64() for layer in last)]
        network = replace(
            fitted.network, hidden=hidden, readout=None, calibration=None, linear=None, added=()
        )
        stream = Stream.empty(
            self._task, self.n_inputs, network.widths[-1], prod(network.target_shape)
        )
        learner = Learner(
            stream, self.learner.alpha if fitted.learner else fitted.attributes["alpha_"]
        )
        # Interaction effects correct the residuals of the old readout, so they go with it.
        return Fitted(network, fitted.attributes | {"interactions_": []}, learner)

    def pruned(self, n_units: int, alpha: float, batch: Batch | None) -> Fitted:
        """Keep the most useful `n_units` in a new model, using `batch` or the stored moments."""
        own = self.fitted.learner
        smaller = Online(self.recipe, self.fitted.copy())
        if batch is not None:
            smaller.fitted = self.empty_copy()
            stream, _ = smaller.summary(batch, were_trained_on=True)
            smaller.fitted.learner = Learner(stream, alpha, stream.n_changes)
            if own is not None and own.has_declared_classes:
                stream.declare(own.stream.classes)
                smaller.learner.has_declared_classes = True
            if self.recipe.uses_labels or self.fitted.network.has_target_means:
                stream.sample.clear()  # calibrating on training rows would be optimistic
        fitted, (*lower, (*scaling, last)) = smaller.fitted, smaller.fitted.network.hidden
        fitted.learner, units = smaller.learner.pruned(n_units)
        hidden: list[Chain] = [*lower, (*scaling, last.select_units(units))]
        # Keep the linear part's extrapolation. The new ridge replaces its other slopes.
        linear = self.fitted.network.linear
        linear = linear and replace(linear, weights=np.zeros_like(linear.weights))
        fitted.network = replace(fitted.network, hidden=hidden, calibration=None, linear=linear)
        smaller.changed()
        smaller.refresh(calibration=True, retunes=False)
        return replace(fitted, learner=own and fitted.learner)

    def new_rows(self, engine: Engine | None, batch: Batch, declared: np.ndarray | None) -> Dataset:
        rows = open_batch(engine, self.fitted.network, self._task, batch)
        allowed = self.stream.all_classes(declared)
        if allowed is not None and (declared is not None or self.learner.has_declared_classes):
            rows = rows.then(RejectUnknownLabels(allowed, _DECLARE))
        return weighted(engine, self.recipe, rows, self._task)

    def summary(
        self, batch: Batch, were_trained_on: bool = False
    ) -> tuple[Stream, ColumnStatistics]:
        """Return a batch's `Stream` and column statistics. Training rows get cross-fitted means."""
        network = self.fitted.network
        with Engine(self.recipe.verbose) as engine:
            rows = open_batch(engine, network, self._task, batch)
            rows, layers = weighted(engine, self.recipe, rows, self._task), network.layers()
            if were_trained_on and network.has_target_means:
                rows, steps = out_of_fold_means(engine, self.recipe, network, rows, self._task)
                rows, layers = rows.then(*steps, drop_groups), layers[1:]
            return self._summary_of(engine, rows, layers)

    def _summary_of(
        self, engine: Engine, rows: Dataset, layers: Chain
    ) -> tuple[Stream, ColumnStatistics]:
        ageing = ByAge(self.recipe.forgetting_factor, rows.n_rows)
        n_targets = prod(self.fitted.network.target_shape)
        return Stream.of_rows(engine, rows, layers, self._task, n_targets, ageing)

    def changed(self, warm_up: WarmUp | None = None) -> Fitted:
        """Update the fitted attributes after the moments have changed, and return the model."""
        self.fitted.warm_up, self.fitted.attributes["solver_"] = warm_up, "direct"
        self.fitted.attributes.pop("validation_losses_", None)  # they describe the old readout
        classes = getattr(self.stream.targets, "classes", None)
        if classes is not None:
            self.fitted.attributes["classes_"] = classes
        return self.fitted

    def refresh(self, calibration: bool = False, retunes: bool = True) -> None:
        """Solve the readout again if the moments have changed, and optionally recalibrate it."""
        fitted, learner, is_supervised = self.fitted, self.learner, self.recipe.uses_labels
        penalty: Penalty = self.recipe.head.penalty  # type: ignore[union-attr]
        with _SOLVING:
            if not learner.stream.count:
                fitted.network = replace(fitted.network, readout=None, calibration=None)
            elif not learner.is_solved:
                may_tune = retunes and (penalty.is_fixed or not is_supervised)
                curve = learner.tune(penalty) if may_tune else None
                if curve:
                    fitted.attributes["alpha_curve_"] = curve.as_dict("alpha")
                coef, intercept = learner.solve(penalty.l1_ratio)
                readout = learner.stream.targets.readout(coef, intercept, np.dtype(np.float64))
                fitted.attributes["alpha_"] = learner.alpha
                fitted.network = replace(fitted.network, readout=readout)
            # In warm-up, supervised layers train on the sample, so calibration would be optimistic.
            if calibration and not (fitted.warm_up and is_supervised):
                network = fitted.network
                renewed = learner.calibration(
                    network.layers(), penalty.l1_ratio, network.calibration
                )
                fitted.network = replace(network, calibration=renewed)
