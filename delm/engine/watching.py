"""Reporting training progress to the log and the user's callback, and stopping on request."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

log = logging.getLogger("delm")


@dataclass(frozen=True)
class Record:
    """The progress of a fit after a round of training, as passed to the user's callback.

    Attributes
    ----------
    stage, round
        The name of what is being trained, and the number of its round, counted from 1.
    step
        The total number of rounds so far, over all stages.
    loss, validation_loss
        The loss on the training rows, and on the validation set (NaN if there is none).
    seconds
        The time since the fit began.
    """

    stage: str
    round: int
    step: int
    loss: float
    validation_loss: float
    seconds: float


@dataclass
class Watch:
    """Logs each round, and stops all training after `max_time` or if `callback` returns True."""

    max_time: float | None = None
    callback: Callable[[Record], object] | None = None
    has_stopped: bool = field(default=False, init=False)
    _n_rounds: int = field(default=0, init=False)
    _began: float = field(default_factory=time.monotonic, init=False)

    @property
    def is_overdue(self) -> bool:
        """Whether `max_time` has passed, so that the current round should be cut short."""
        return self.max_time is not None and time.monotonic() - self._began >= self.max_time

    def after_round(
        self, stage: str, number: int, loss: float, validation_loss: float, pace: str
    ) -> None:
        self._n_rounds, seconds = self._n_rounds + 1, time.monotonic() - self._began
        losses = f"loss {loss:.6g}, held-out loss {validation_loss:.6g}"
        log.info("%s, round %d: %s; %s", stage, number, losses, pace)
        record = Record(stage, number, self._n_rounds, loss, validation_loss, seconds)
        answer = self.callback(record) if self.callback is not None else None
        # Only True itself stops: a callback such as `file.write` returns a number of characters.
        if answer is True or answer is np.True_ or self.is_overdue:
            self.has_stopped = True
            log.info("Training stops after %.1f s, with the best layers so far", seconds)
