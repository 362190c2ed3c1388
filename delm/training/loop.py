"""The training loop of all methods: progress, the best parameters, early stopping, checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from delm.engine.passes import Engine
from delm.engine.progress import progress_bar

History = dict[str, list[Any]]
Figures = dict[str, Any]  # the metrics of one round, by name
Note = Callable[["Progress"], None]  # checkpoints the progress


@dataclass(frozen=True)
class Stopping:
    """When to stop: at `max_iter` rounds, or if `patience` rounds cut the loss by under `tol`.

    `tol` is relative. With `is_early` (early stopping), the validation loss is monitored instead of
    the training loss, and the best round's parameters are the result.
    """

    max_iter: int
    tol: float
    is_early: bool
    patience: int


@dataclass(frozen=True)
class Progress:
    """An immutable snapshot of training, which a checkpoint can therefore save later."""

    parameters: Any
    state: dict[str, Any] = field(default_factory=dict)  # plain values the method needs to resume
    history: History = field(default_factory=dict)
    n_rounds: int = 0
    lowest: tuple[float, ...] = ()  # the lowest monitored loss up to each round
    best: Any = None  # the parameters that had the lowest loss
    is_finished: bool = False

    def watching(self, loss: float) -> "Progress":
        loss = np.inf if np.isnan(loss) else loss
        if self.lowest and not loss < self.lowest[-1]:
            return replace(self, lowest=(*self.lowest, self.lowest[-1]))
        return replace(self, lowest=(*self.lowest, loss), best=self.parameters)

    def has_improved(self, tol: float, n_rounds: int, n_ago: int = 0) -> bool:
        """Return whether the best loss fell by the fraction `tol` over `n_rounds` rounds.

        The latest `n_ago` rounds are ignored. The answer is True if too few rounds have run.
        """
        lowest = self.lowest[: len(self.lowest) - n_ago]
        return len(lowest) <= n_rounds or lowest[-1] < (1 - tol) * lowest[-1 - n_rounds]

    def result(self, stopping: Stopping) -> Any:
        return self.best if stopping.is_early and self.lowest else self.parameters


class Method(ABC):
    """An optimisation algorithm, such as L-BFGS, that the training loop runs round by round."""

    unit = "rounds"
    loss_name = "loss"  # the metric that is monitored when there is no validation set

    @abstractmethod
    def round(self, now: Progress, note: Note) -> tuple[Progress, Figures]:
        """Train for one round. Return the progress and metrics, including the "validation" loss.

        The method may call `note` to checkpoint mid-round, and must be able to resume from there.
        """

    def resumed(self, now: Progress) -> Progress:
        """Adapt progress that was loaded from a checkpoint, before training continues."""
        return now

    @classmethod
    def rounds(cls, runs: Sequence["Run"]) -> list[tuple[Progress, Figures]]:
        """Train each of several independent models for one round, in parallel if possible."""
        return [run.method.round(run.now, run.note) for run in runs]


@dataclass
class Run:
    """The training of one model, which resumes from the checkpoint's `entry` if that exists."""

    engine: Engine
    entry: str
    label: str
    method: Method
    now: Progress
    stopping: Stopping

    def __post_init__(self) -> None:
        if (saved := self.engine.journal.load(self.entry)) is not None:
            self.now = self.method.resumed(Progress(**saved))

    @property
    def is_over(self) -> bool:
        return self.now.is_finished or self.now.n_rounds >= self.stopping.max_iter

    def note(self, progress: Progress) -> None:
        # A copy, as early versions of Python 3.13 can empty a `__dict__` that outlives its object.
        self.engine.journal.offer(self.entry, dict(vars(progress)))

    def end_round(self, now: Progress, figures: Figures, bar: tqdm, pace: str) -> None:
        """Record a round's metrics, test for convergence, checkpoint, and report progress."""
        stopping, watch, loss_name = self.stopping, self.engine.watch, self.method.loss_name
        now = now.watching(figures["validation" if stopping.is_early else loss_name])
        self.now = replace(
            now,
            history={k: [*now.history.get(k, ()), value] for k, value in figures.items()},
            n_rounds=now.n_rounds + 1,
            is_finished=now.is_finished or not now.has_improved(stopping.tol, stopping.patience),
        )
        self.note(self.now)
        bar.set_postfix({k: figures[k] for k in (loss_name, "validation")}, False)
        bar.update()
        if not watch.has_stopped:
            loss, held_out = (float(figures[name]) for name in (loss_name, "validation"))
            watch.after_round(self.label, self.now.n_rounds, loss, held_out, pace)
        if watch.has_stopped:  # a resumed fit must not reuse work done after this stop
            self.engine.journal.close()


def train(
    engine: Engine, entry: str, label: str, method: Method, start: Progress, stopping: Stopping
) -> Progress:
    """Train one model from `start` until the `stopping` rule is met, and return the progress."""
    run = Run(engine, entry, label, method, start, stopping)
    train_side_by_side(engine, [run])
    return run.now


def train_side_by_side(engine: Engine, runs: Sequence[Run]) -> None:
    """Train several independent models in lockstep, with one method, until each has stopped."""
    with ExitStack() as stack:
        bars = [stack.enter_context(_bar(run)) for run in runs]
        while not engine.watch.has_stopped:
            going = [(run, bar) for run, bar in zip(runs, bars, strict=True) if not run.is_over]
            if not going:
                break
            pace = engine.pace()
            results = runs[0].method.rounds([run for run, _ in going])
            for (run, bar), (now, figures) in zip(going, results, strict=True):
                run.end_round(now, figures, bar, pace())


@contextmanager
def _bar(run: Run) -> Iterator[tqdm]:
    with progress_bar(run.engine.verbose, run.label, run.stopping.max_iter, run.method.unit) as bar:
        bar.update(run.now.n_rounds)
        yield bar
        bar.total = run.now.n_rounds
