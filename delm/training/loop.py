"""The loop of all training. It owns progress, the best state, stopping and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from delm.engine.passes import Engine
from delm.engine.progress import progress_bar

History = dict[str, list[Any]]
Note = Callable[["Progress"], None]


@dataclass(frozen=True)
class Stopping:
    """Stop after `max_iter` rounds, or when `patience` of them gain less than `tol` of the loss.

    If it `is_early`, the loss is that of held-out rows, and the best round is the result.
    """

    max_iter: int
    tol: float
    is_early: bool
    patience: int


@dataclass(frozen=True)
class Progress:
    """Where training stands. It is replaced, never changed, so a checkpoint can hold on to it.

    Attributes
    ----------
    state
        What else the method needs in order to go on, as plain values.
    lowest, best
        The lowest watched loss up to each round, and the parameters that had it.
    """

    parameters: Any
    state: dict[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=dict)
    n_rounds: int = 0
    lowest: tuple[float, ...] = ()
    best: Any = None
    is_finished: bool = False

    def watching(self, loss: float) -> "Progress":
        loss = np.inf if np.isnan(loss) else loss
        if self.lowest and not loss < self.lowest[-1]:
            return replace(self, lowest=(*self.lowest, self.lowest[-1]))
        return replace(self, lowest=(*self.lowest, loss), best=self.parameters)

    def has_gained(self, tol: float, n_rounds: int, n_ago: int = 0) -> bool:
        """Whether so many rounds, up to `n_ago`, lowered the loss by that share, or never ran."""
        lowest = self.lowest[: len(self.lowest) - n_ago]
        return len(lowest) <= n_rounds or lowest[-1] < (1 - tol) * lowest[-1 - n_rounds]

    def result(self, stopping: Stopping) -> Any:
        return self.best if stopping.is_early and self.lowest else self.parameters


class Method(ABC):
    """One way to take a round of training."""

    unit = "rounds"
    loss_name = "loss"  # the figure that is watched when no rows are held out

    @abstractmethod
    def round(self, now: Progress, note: Note) -> tuple[Progress, dict[str, Any]]:
        """Take or finish a round. Also give its figures, with the held-out loss as "validation".

        It may `note` where it stands within the round, and must then be able to go on from there.
        """

    def resumed(self, now: Progress) -> Progress:
        """Take up progress from a checkpoint."""
        return now

    @classmethod
    def rounds(cls, runs: Sequence["Run"]) -> list[tuple[Progress, dict[str, Any]]]:
        """Take a round of each of several independent runs, in parallel if the method can."""
        return [run.method.round(run.now, run.note) for run in runs]


@dataclass
class Run:
    """The training of one model. It goes on from the journal's `entry`, if there is one."""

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
        self.engine.journal.offer(self.entry, vars(progress))

    def end_round(self, now: Progress, figures: dict[str, Any], bar: Any, pace: str) -> None:
        """Record a round, and report it to the progress bar and the callback."""
        stopping, watch, loss_name = self.stopping, self.engine.watch, self.method.loss_name
        now = now.watching(figures["validation" if stopping.is_early else loss_name])
        self.now = replace(
            now,
            history={k: [*now.history.get(k, ()), value] for k, value in figures.items()},
            n_rounds=now.n_rounds + 1,
            is_finished=now.is_finished or not now.has_gained(stopping.tol, stopping.patience),
        )
        self.note(self.now)
        bar.set_postfix({k: figures[k] for k in (loss_name, "validation")}, False)
        bar.update()
        if not watch.has_stopped:
            loss, held_out = (float(figures[name]) for name in (loss_name, "validation"))
            watch.after_round(self.label, self.now.n_rounds, loss, held_out, pace)
        if watch.has_stopped:  # what follows is no part of the fit that would resume
            self.engine.journal.close()


def train(
    engine: Engine, entry: str, label: str, method: Method, start: Progress, stopping: Stopping
) -> Progress:
    """Take rounds until `stopping` says so."""
    train_side_by_side(engine, [run := Run(engine, entry, label, method, start, stopping)])
    return run.now


def train_side_by_side(engine: Engine, runs: Sequence[Run]) -> None:
    """Take the rounds of independent runs of one method together, until each is over."""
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
def _bar(run: Run) -> Iterator[Any]:
    with progress_bar(run.engine.verbose, run.label, run.stopping.max_iter, run.method.unit) as bar:
        bar.update(run.now.n_rounds)
        yield bar
        bar.total = run.now.n_rounds
