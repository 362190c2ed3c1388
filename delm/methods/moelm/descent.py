"""Resumable MO-ELMAE training: each round solves for the head, then steps the encoder."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from delm.data.dataset import Dataset
from delm.engine.blas import blas_threads
from delm.fitting.validation import validation_loss
from delm.maths.devices import Array
from delm.maths.lbfgs import LBFGS, Point
from delm.methods.moelm.objective import Objective
from delm.methods.moelm.terms import TERMS, LabelWeights
from delm.training.loop import History, Method, Note, Progress, Stopping

STEPS_PER_ROUND = 10
PATIENCE = 4
_SINGLE_THREAD_FLOPS = 1e9


def encoder_and_head(parameters: dict[str, Any]) -> tuple[Array, LabelWeights | None]:
    return parameters["encoder"], parameters["head"] and LabelWeights(**parameters["head"])


def _parameters(encoder: Array, head: LabelWeights | None) -> dict[str, object]:
    return {"encoder": encoder, "head": head and {"coef": head.coef, "intercept": head.intercept}}


@dataclass
class Descent(Method):
    """Trains in rounds that each solve for the head β_T, then run L-BFGS on the encoder β_X."""

    objective: Objective
    optimiser: LBFGS
    validation: Dataset | None
    stopping: Stopping
    entry: str

    loss_name = "objective"

    def start(self, encoder: Array, head: LabelWeights | None, history: History) -> Progress:
        """Return the initial progress. If `head` is given, the first round does not re-solve it."""
        encoder = self.objective.engine.driver_device.put(encoder)
        return Progress(_parameters(encoder, head), self._state(None, 0), history)

    def resumed(self, now: Progress) -> Progress:
        put = self.objective.engine.driver_device.put
        self.optimiser.restore(put(now.state["optimiser"]))
        self.objective.needs_float64 = now.state["needs_float64"]
        parameters = now.parameters | {"encoder": put(now.parameters["encoder"])}
        return replace(now, parameters=parameters, state=put(now.state))

    def _state(self, point: Point | None, n_steps: int) -> dict[str, object]:
        """Return the state to checkpoint. Mid-round, `point` is where `n_steps` steps led."""
        return {
            "optimiser": self.optimiser.stored(),
            "needs_float64": self.objective.needs_float64,
            "point": point and dict(vars(point)),
            "n_steps": n_steps,
        }

    def round(self, now: Progress, note: Note) -> tuple[Progress, dict[str, object]]:
        encoder, head = encoder_and_head(now.parameters)
        if now.state["point"] is None:
            self.objective.engine.journal.enter(f"{self.entry}-round-{now.n_rounds}")
            if head is None or now.n_rounds:
                head = self.objective.best_head(encoder, head)
            now = replace(now, parameters=_parameters(encoder, head))
            if self.stopping.is_early and not now.n_rounds:
                now = now.watching(self._validate(encoder, head))
        # BLAS threads spin after each call, and would take the cores from the pass that follows.
        flops = 2 * encoder.shape[0] * prod(encoder.shape)
        is_small = encoder.ndim == 1 or flops < _SINGLE_THREAD_FLOPS
        with blas_threads(1 if is_small else None):
            now, point, validation = self._steps(now, note)
        figures = dict.fromkeys(TERMS, 0.0) | point.details
        figures |= {"objective": point.loss, "validation": validation}
        has_moved = bool(now.state["n_steps"])
        return replace(now, state=self._state(None, 0), is_finished=not has_moved), figures

    def _steps(self, now: Progress, note: Note) -> tuple[Progress, Point, float]:
        """Take a round's L-BFGS steps. Return the progress, last point and validation loss."""
        encoder, head = encoder_and_head(now.parameters)

        def evaluate(x: Array) -> Point:
            result = self.objective.evaluate(x, head)
            return Point(x, result.total, result.gradient, result.terms)

        point = Point(**now.state["point"]) if now.state["point"] else evaluate(encoder)
        if not np.isfinite(point.loss):
            raise OverflowError("The objective overflows. Set standardize=True, or rescale X.")
        for n_steps in range(now.state["n_steps"], STEPS_PER_ROUND + 1):
            state = self._state(point, n_steps)
            now = replace(now, parameters=_parameters(point.x, head), state=state)
            note(now)
            lower = self.optimiser.step(evaluate, point) if n_steps < STEPS_PER_ROUND else None
            if lower is None:
                break
            point = lower
        return now, point, self._validate(point.x, head)

    def _validate(self, encoder: Array, head: LabelWeights | None) -> float:
        """Return the validation loss or, without labels, the unpenalised validation objective."""
        objective = self.objective
        if self.validation is None:
            return np.nan
        if head is None or objective.targets is None:
            weights = replace(objective.weights, encoder_alpha=0)
            unseen = replace(objective, rows=self.validation, weights=weights)
            return unseen.evaluate(encoder, None, with_gradient=False).total
        features = self.validation.then(*objective.layers(encoder))
        return validation_loss(features, head.coef, head.intercept, objective.targets)
