"""Telling the log and the user's callback how training goes, and stopping it when asked."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

log = logging.getLogger("delm")


@dataclass(frozen=True)
class Record:
    """Where a fit stands after a round of training.

    Attributes
    ----------
    stage, round
        What is being trained, and its round from 1.
    step
        The rounds of all the stages so far.
    loss, validation_loss
        Those of the training rows, and of the held-out rows or else NaN.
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
    """Decides after each round whether training is to stop, for good."""

    max_time: float | None = None
    callback: Callable[[Record], object] | None = None
    has_stopped: bool = field(default=False, init=False)
    _n_rounds: int = field(default=0, init=False)
    _began: float = field(default_factory=time.monotonic, init=False)

    @property
    def is_overdue(self) -> bool:
        """Whether `max_time` has passed, so that a long round should end where it is."""
        return self.max_time is not None and time.monotonic() - self._began >= self.max_time

    def after_round(
        self, stage: str, number: int, loss: float, validation_loss: float, pace: str
    ) -> None:
        self._n_rounds, seconds = self._n_rounds + 1, time.monotonic() - self._began
        losses = f"loss {loss:.6g}, held-out loss {validation_loss:.6g}"
        log.info("%s, round %d: %s; %s", stage, number, losses, pace)
        record = Record(stage, number, self._n_rounds, loss, validation_loss, seconds)
        answer = self.callback(record) if self.callback is not None else None
        # Not any true value, since a callback that writes a log returns the number of characters.
        if answer is True or answer is np.True_ or self.is_overdue:
            self.has_stopped = True
            log.info("Training stops after %.1f s, with the best layers so far", seconds)
