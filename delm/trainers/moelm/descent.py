"""An MO-ELMAE's rounds: a ridge solve for β_T, then L-BFGS steps on β_X. Any step can resume."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.passes import blas_threads
from delm.engine.progress import progress_bar
from delm.fitting.validation import held_out_losses
from delm.maths.devices import Array
from delm.maths.lbfgs import LBFGS, Point
from delm.maths.objective import TERMS, Head
from delm.trainers.moelm.objective import Objective

STEPS_PER_ROUND = 10
PATIENCE = 4
_SINGLE_THREAD_FLOPS = 1e9

History = dict[str, list[float]]


def empty_history() -> History:
    return {name: [] for name in (*TERMS, "objective", "validation")}


@dataclass(frozen=True)
class Stopping:
    max_iter: int
    tol: float
    is_early: bool
    patience: int = PATIENCE
    # After each so many steps, a round ends unless they lowered the held-out loss by `tol` a time.
    trial_steps: int | None = None


@dataclass(frozen=True)
class Progress:
    """Where training stands. It is replaced, never changed, so a checkpoint can hold on to it.

    Attributes
    ----------
    lowest, best
        The lowest watched loss up to each round, and the encoder that had it.
    head, point, n_steps
        Within a round: its β_T, the objective at `encoder`, and the steps taken.
    """

    encoder: Array
    history: History
    n_rounds: int = 0
    lowest: tuple[float, ...] = ()
    best: Any = None
    is_finished: bool = False
    head: Head | None = None
    point: Point | None = None
    n_steps: int = 0

    def watching(self, loss: float) -> "Progress":
        if self.lowest and not loss < self.lowest[-1]:
            return replace(self, lowest=(*self.lowest, self.lowest[-1]))
        return replace(self, lowest=(*self.lowest, loss), best=self.encoder)

    def has_levelled_off(self, stopping: Stopping) -> bool:
        lowest, patience = self.lowest, stopping.patience
        return len(lowest) > patience and lowest[-1] >= (1 - stopping.tol) * lowest[-1 - patience]

    def stored(self) -> dict[str, Any]:
        head, point = self.head, self.point
        return {
            "encoder": self.encoder,
            "history": self.history,
            "n_rounds": self.n_rounds,
            "lowest": self.lowest,
            "best": self.best,
            "is_finished": self.is_finished,
            "head": head and {"coef": head.coef, "intercept": head.intercept},
            "point": point
            and {
                "x": point.x,
                "loss": point.loss,
                "gradient": point.gradient,
                "details": point.details,
            },
            "n_steps": self.n_steps,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Progress":
        head, point = stored["head"], stored["point"]
        parts: dict[str, Any] = {"head": head and Head(**head), "point": point and Point(**point)}
        return cls(**stored | parts)


class Descent:
    def __init__(
        self,
        objective: Objective,
        optimiser: LBFGS,
        held_out: Dataset | None,
        stopping: Stopping,
        depth: int,
        label: str,
        start: Progress,
    ) -> None:
        self._objective, self._optimiser, self._stopping = objective, optimiser, stopping
        self._label = label
        self._validate = _validator(objective, held_out)
        self.stops_early = stopping.is_early and held_out is not None
        self._journal, self._entry = objective.engine.journal, f"progress-{depth}"
        self._start = start
        if (saved := self._journal.load(self._entry)) is not None:
            put = objective.engine.driver_device.put
            head = {"head": saved["progress"]["head"]}  # which stays in NumPy
            self._start = Progress.restored(put(saved["progress"]) | head)
            optimiser.restore(put(saved["optimiser"]))
            objective.needs_float64 = saved["needs_float64"]

    def run(self) -> Progress:
        now, max_iter = self._start, self._stopping.max_iter
        with progress_bar(self._objective.engine.verbose, self._label, max_iter, "rounds") as bar:
            bar.update(now.n_rounds)
            while not now.is_finished and now.n_rounds < max_iter:
                now = self._noted(self._round(now))
                watched = {name: now.history[name][-1] for name in ("objective", "validation")}
                bar.set_postfix(watched, refresh=False)
                bar.update()
            bar.total = now.n_rounds
        return now

    def _round(self, now: Progress) -> Progress:
        self._objective.begin_round(now.n_rounds)
        if now.point is None:
            self._journal.enter(f"{self._entry}-round-{now.n_rounds}")
            now = replace(now, head=self._objective.best_head(now.encoder))
            if self.stops_early and not now.n_rounds:
                now = now.watching(self._validate(now.encoder, now.head))
        # BLAS threads spin after each call, and would take the cores from the pass that follows.
        is_small = (
            now.encoder.ndim == 1
            or 2 * now.encoder.shape[0] * prod(now.encoder.shape) < _SINGLE_THREAD_FLOPS
        )
        with blas_threads(1 if is_small else None):
            now, point = self._steps(now)
        figures = point.details | {
            "objective": point.loss,
            "validation": self._validate(now.encoder, now.head),
        }
        now = now.watching(figures["validation" if self.stops_early else "objective"])
        return Progress(
            now.encoder,
            {name: [*values, figures[name]] for name, values in now.history.items()},
            now.n_rounds + 1,
            now.lowest,
            now.best,
            is_finished=not now.n_steps or now.has_levelled_off(self._stopping),
        )

    def _steps(self, now: Progress) -> tuple[Progress, Point]:
        def evaluate(x: Array) -> Point:
            result = self._objective.evaluate(x, now.head)
            assert result.gradient is not None
            return Point(x, result.total, result.gradient, result.terms)

        point = now.point or evaluate(now.encoder)
        if not np.isfinite(point.loss):
            raise OverflowError("The objective overflows. Set standardize=True, or rescale X.")
        now = self._noted(replace(now, point=point))
        while (
            now.n_steps < STEPS_PER_ROUND
            and not self._is_in_vain(now)
            and (lower := self._optimiser.step(evaluate, point))
        ):
            point = lower
            now = self._noted(replace(now, encoder=point.x, point=point, n_steps=now.n_steps + 1))
        return now, point

    def _is_in_vain(self, now: Progress) -> bool:
        every = self._stopping.trial_steps
        if every is None or not now.n_steps or now.n_steps % every:
            return False
        wanted = self._stopping.tol * now.n_steps / every
        return self._validate(now.encoder, now.head) > (1 - wanted) * now.lowest[-1]

    def _noted(self, now: Progress) -> Progress:
        state = {
            "optimiser": self._optimiser.stored(),
            "needs_float64": self._objective.needs_float64,
        }
        self._journal.offer(self._entry, state | {"progress": now.stored()})
        return now


def _validator(
    objective: Objective, held_out: Dataset | None
) -> Callable[[Array, Head | None], float]:
    """How well the held-out rows' labels are predicted or, without labels, their two terms."""
    if held_out is None:
        return lambda encoder, head: np.nan
    unseen = replace(objective, rows=held_out, weights=replace(objective.weights, encoder_alpha=0))

    def validate(encoder: Array, head: Head | None) -> float:
        if head is None or objective.targets is None:
            return unseen.evaluate(encoder, None, with_gradient=False).total
        features = held_out.then(*objective.layers(encoder))
        readout = head.coef[None], head.intercept[None]
        return float(held_out_losses(objective.engine, features, *readout, objective.targets)[0])

    return validate
