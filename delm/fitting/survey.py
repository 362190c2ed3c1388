"""The first pass of every fit: it checks the rows, and learns all that is needed to start."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from delm.data.dataset import Block, Dataset, prepare
from delm.data.inputs import Task, numeric_targets, require_weight, rows_in_memory
from delm.engine.passes import Engine
from delm.fitting.categories import Codes, in_folds, in_folds_of_groups
from delm.fitting.findings import Findings, Survey
from delm.fitting.grouping import (
    PLACE_BITS,
    ByInput,
    ByRun,
    Side,
    grouping_of,
    in_runs,
    inputs_repeat,
    is_by_order,
)
from delm.fitting.labels import warn_of_spellings
from delm.fitting.sampling import (
    KeysAbove,
    Sample,
    most_sampled_rows,
    n_events,
    tempered_inputs,
    with_keys,
)
from delm.fitting.targets import ClassTargets, LabelSets, RealTargets, Targets, label_sets
from delm.fitting.training_data import TrainingData
from delm.layers import Chain, TargetMeans
from delm.model import Network

# Rows that repeat this often, and are few, cover their domain: new rows will be among them.
_COVERING_REPEATS, _FEW_ROWS = 10, 2000
# With fewer distinct rows than this, none can be spared.
FEWEST_TO_HOLD_OUT = 50
CALIBRATION_ROWS, _FEWEST_FOR_BASE_RATE = 2000, 5
# Where events are rare, up to this share of the rows is held out to get so many.
_MOST_SHARE_FOR_EVENTS, _TELLING_EVENTS = 0.25, 15


@dataclass(frozen=True)
class Needs:
    """What a fit wants of its survey.

    Attributes
    ----------
    fewest_to_hold_out, hold_out_fraction
        Without validation rows, hold out that share of the distinct rows, if there are that many.
    sample_rows, reference_rows, probe_rows
        The sizes of those samples in `TrainingData`.
    codes
        Those of a table, whose target means are to be found.
    layers_are_supervised
        If so, only held-out rows can be the probe.
    is_partial
        Whether more rows will follow, so that one class is enough.
    may_hold_out_runs
        Whether to hold out runs of rows, should neighbours turn out to be near copies.
    """

    fewest_to_hold_out: float | None = None
    hold_out_fraction: float = 0.1
    sample_rows: int = 0
    reference_rows: int = 0
    probe_rows: int = 0
    codes: Codes | None = None
    layers_are_supervised: bool = False
    measures_columns: bool = True
    is_partial: bool = False
    may_hold_out_runs: bool = False
    seed: int = 0

    def joined(self, above: "Needs") -> "Needs":
        """Combine a step's needs with those of a later one."""
        fewest = filter(None, (self.fewest_to_hold_out, above.fewest_to_hold_out))
        return Needs(
            min(fewest, default=None),
            sample_rows=max(self.sample_rows, above.sample_rows),
            probe_rows=self.probe_rows or above.probe_rows,
        )


def with_numbers(rows: Dataset, task: Task) -> Dataset:
    """Targets and label sets as checked float64 matrices."""
    return rows.then(
        *{"regression": [numeric_targets], "multilabel": [label_sets]}.get(task or "", [])
    )


def survey(
    engine: Engine,
    rows: Dataset,
    task: Task,
    n_targets: int,
    needs: Needs,
    validation: Dataset | None = None,
) -> TrainingData:
    """Check and measure the rows, and choose those to hold out, in one pass.

    If that shows rows to have near copies, another pass holds those out together instead.
    """
    judges = validation is None and bool(needs.fewest_to_hold_out or needs.probe_rows)
    looks = judges and needs.may_hold_out_runs and not grouping_of(rows)
    data, found = _surveyed(engine, rows, task, n_targets, needs, validation, looks)
    if not looks:
        return data
    sample, n_codes = found.sample.rows(), needs.codes.n_columns if needs.codes else 0
    # Where inputs repeat because a category does, new rows will have the same categories.
    may_repeat = task == "regression" and not n_codes
    if may_repeat and inputs_repeat(sample) and not _fill_their_grid(sample.X):
        rows = with_numbers(rows, task).then(ByInput())
    elif found.neighbours.are_near_copies(sample, data.n_independent, n_codes):
        rows = in_runs(rows)
    else:
        return data
    grouped, found = _surveyed(engine, rows, task, n_targets, needs, None, False)
    # Rows that are sorted by class have like neighbours too, and those are no copies.
    return data if found.groups and found.groups.hide_a_class else grouped


def _class_sizes(found: Findings) -> dict[Any, float]:
    """Estimate each class's rows from the sample, erring on the high side."""
    if not found.classes:
        return {}
    counts = Counter(labels := found.sample.rows().y.tolist())
    return {k: (1 + counts[k]) * found.n_rows / len(labels) for k in found.classes[0].tolist()}


def _surveyed(
    engine: Engine,
    rows: Dataset,
    task: Task,
    n_targets: int,
    needs: Needs,
    validation: Dataset | None,
    compares_neighbours: bool,
) -> tuple[TrainingData, Findings]:
    rows, grouping = with_numbers(rows, task), grouping_of(rows)
    validation = validation and with_numbers(validation, task)
    hold_out = needs.fewest_to_hold_out if validation is None else None
    if grouping and validation is None:  # even if it is only to calibrate
        hold_out = FEWEST_TO_HOLD_OUT
    if needs.codes:
        rows = rows.then(in_folds_of_groups) if grouping else in_folds(rows, needs.seed)
    most = most_sampled_rows(rows.width)
    size = (
        most
        if hold_out
        else min(most, max(needs.sample_rows, needs.reference_rows, needs.probe_rows))
    )
    size = min(size, rows.n_rows + 1)  # which tells a sample of all the rows from a full one
    n_targets *= task in ("regression", "multilabel")
    by_groups = bool(grouping and hold_out)
    parts = needs.measures_columns, size, needs.codes, by_groups, compares_neighbours
    found = engine.reduce(rows, Survey(rows.width, task, n_targets, *parts), "Surveying")
    require_weight(found.features.weight)
    targets = _targets(task, found, needs.is_partial)
    encoding: Any = () if targets is None else (targets,)

    n_distinct = found.sample.n_distinct() if hold_out else rows.n_rows
    n_effective = max(n_distinct, found.n_rows / _COVERING_REPEATS)
    covers_domain = n_distinct < min(n_effective, _FEW_ROWS) and _fill_their_grid(
        found.sample.rows().X
    )
    n_independent = (
        n_effective if covers_domain else found.sample.n_distinct() if size else n_distinct
    )
    held_out, candidates, n_probed = validation, found.sample, needs.probe_rows
    if found.sample and isinstance(targets, ClassTargets):
        targets = targets.as_in(found.sample.rows())
        encoding, n_probed = (targets,), _probe_size(targets, found.sample.rows(), n_probed)
    rejoining, probe, groups = None, None, None
    if found.groups and found.n_rows >= FEWEST_TO_HOLD_OUT:
        n_keys = n_distinct if isinstance(grouping, ByInput) else found.n_rows
        count = max(1, round(needs.hold_out_fraction * n_keys))
        groups = found.groups.held_out(count, _class_sizes(found))
    if groups:
        # Beyond so many rows, two of one group may have been given the same key.
        are_all = groups.are_all and (isinstance(grouping, ByRun) or rows.n_rows <= 2**PLACE_BITS)
        chosen, side = groups.rows, partial(Side, groups.bound, groups.spared)
        if found.code_sums and groups.are_all and is_by_order(grouping):
            chosen = found.code_sums.in_one_fold(chosen)
        held_out = rows_in_memory(chosen)
        rejoining = held_out if are_all else rows.then(side(is_above=False))
        rows = rows.then(side(is_above=True))
        chosen = grouping.inner(chosen) if isinstance(grouping, ByRun) else chosen
        if needs.layers_are_supervised or not _lack_a_side(targets, chosen):
            stride = ceil(len(chosen) / _probe_size(targets, chosen, CALIBRATION_ROWS))
            probe, n_probed = chosen[::stride], 0
    elif hold_out and n_distinct >= hold_out and not covers_domain:
        share = _share_to_hold_out(needs.hold_out_fraction, found.sample.rows(), n_distinct)
        count = max(1, min(round(share * n_distinct), int(n_distinct) - 2))
        chosen = found.sample.lowest(count)
        rows = rows.then(KeysAbove(chosen.keys[-1]))
        held_out = rejoining = rows_in_memory(chosen)
        n_probed = min(n_probed, count) if needs.layers_are_supervised else n_probed
    elif validation is not None and n_probed:
        candidates = engine.reduce(validation.then(with_keys), Sample(min(most, n_probed)), None)
    elif needs.layers_are_supervised and not covers_domain:
        n_probed = 0

    def encoded(sample: Block | None) -> Block | None:
        return (sample and prepare(sample, encoding)) or None

    is_trained_on = validation is None and probe is None  # the rest of a group would flatter it
    if n_probed and candidates:
        probe = candidates.lowest(n_probed)
    # The sample, and the held-out rows as they are and as they were scaled, stay with the driver.
    engine.hold(
        3 * min(size, rows.n_rows) * (rows.width * max(4, rows.dtype.itemsize) + 8 * n_targets)
    )
    judging = held_out
    if held_out and validation is None:
        judging = rows_in_memory(replace(chosen, weights=tempered_inputs(chosen)))
    data = TrainingData(
        train=rows.then(*encoding),
        held_out=judging and judging.then(*encoding),
        rejoining=rejoining and rejoining.then(*encoding),
        targets=targets,
        columns=found.features,
        n_effective=n_effective,
        n_independent=n_independent,
        input_width=rows.width,
        n_rows=found.n_rows,
        weighted_share=found.n_rows / rows.n_rows,
        sample=encoded(found.sample.lowest(needs.sample_rows)) if needs.sample_rows else None,
        reference=encoded(found.sample.lowest(needs.reference_rows))
        if needs.reference_rows
        else None,
        probe=encoded(probe),
        unseen_sample=probe if validation is None else None,
        is_partial=needs.is_partial,
        is_grouped=by_groups,
        probe_is_trained_on=is_trained_on,
    )
    if found.code_sums is None or targets is None:
        return data, found
    layer, steps = found.code_sums.means(task, targets, rows, bool(grouping))
    return replace(data.then(*steps), preprocessing=(layer,), unseen_sample=None), found


def _share_to_hold_out(usual: float, rows: Block, n_distinct: float) -> float:
    """Hold out more where most rows have one target, since only the others show overfitting."""
    if (share := n_events(rows) / len(rows)) > 1 / 3:
        return usual
    return max(usual, min(_TELLING_EVENTS / max(1, share * n_distinct), _MOST_SHARE_FOR_EVENTS))


def _lack_a_side(targets: Targets | None, rows: Block) -> bool:
    """Whether they have too few of one of two classes to show its base rate."""
    if not isinstance(targets, ClassTargets) or targets.width != 2:
        return False
    return bool(min(np.sum(rows.y == each) for each in targets.classes) < _FEWEST_FOR_BASE_RATE)


def _probe_size(targets: Targets | None, rows: Block, usual: int) -> int:
    """Give the rows to calibrate on: all that were sampled, if one of two classes is rare."""
    is_rare = isinstance(targets, ClassTargets) and targets.has_rare_class
    return len(rows) if usual and is_rare else usual


def cross_fitted(
    engine: Engine, network: Network, rows: Dataset, task: Task, targets: Targets
) -> tuple[Dataset, Chain]:
    """Give rows to solve a readout from, and the network's layers that they have yet to go through.

    The model's own target means may hold these rows' targets, so a pass finds those out of fold.
    """
    if not isinstance(network.layers()[0], TargetMeans):
        return rows, network.layers()
    rows, is_real = in_folds(rows, network.seed), task != "classification"
    sums = Survey(
        rows.width, task, targets.width * is_real, False, 0, Codes.of(network.intake.encoding)
    )
    found: Any = engine.reduce(with_numbers(rows, task), sums, "Surveying")
    if task == "regression":
        targets = RealTargets.standardising(found.targets.mean, found.targets.variance)
    return rows.then(*found.code_sums.means(task, targets, rows)[1]), network.layers()[1:]


def _fill_their_grid(X: np.ndarray) -> bool:
    """Whether these rows are a good share of all that their columns' values could make."""
    n_values = 1 + np.count_nonzero(np.diff(np.sort(X, axis=0), axis=0), axis=0)
    is_flag = n_values == 2
    # The flags of one category exclude each other, so they count by the patterns that occur.
    n_patterns = len(np.unique(X[:, is_flag], axis=0)) if is_flag.any() else 1
    return bool(np.log(n_values[~is_flag]).sum() + np.log(n_patterns) <= np.log(4 * len(X)))


def _targets(task: Task, found: Findings, is_partial: bool) -> Targets | None:
    if task == "regression":
        return RealTargets.standardising(found.targets.mean, found.targets.variance)
    if task == "multilabel":
        return LabelSets(len(found.targets.mean))
    if task is None:
        return None
    (classes,) = found.classes
    if len(classes) < 2 and not is_partial:
        raise ValueError(
            f"y has only one class, {classes.tolist()[0]!r}, in the rows that have weight. "
            "A classifier needs two or more."
        )
    warn_of_spellings(classes.tolist())
    return ClassTargets(classes)
