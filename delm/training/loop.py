"""The loop of all training. It owns progress, the best state, stopping and checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable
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


def train(
    engine: Engine, entry: str, label: str, method: Method, start: Progress, stopping: Stopping
) -> Progress:
    """Take rounds until `stopping` says so, going on from the journal's `entry` if there is one."""
    saved = engine.journal.load(entry)
    now = start if saved is None else method.resumed(Progress(**_migrated(saved)))

    def note(progress: Progress) -> None:
        engine.journal.offer(entry, vars(progress))

    with progress_bar(engine.verbose, label, stopping.max_iter, method.unit) as bar:
        bar.update(now.n_rounds)
        while not now.is_finished and now.n_rounds < stopping.max_iter:
            if engine.watch.has_stopped:
                break
            pace = engine.pace()
            now, figures = method.round(now, note)
            now = now.watching(figures["validation" if stopping.is_early else method.loss_name])
            now = replace(
                now,
                history={k: [*now.history.get(k, ()), value] for k, value in figures.items()},
                n_rounds=now.n_rounds + 1,
                is_finished=now.is_finished or not now.has_gained(stopping.tol, stopping.patience),
            )
            note(now)
            bar.set_postfix({k: figures[k] for k in (method.loss_name, "validation")}, False)
            bar.update()
            loss, held_out = (float(figures[name]) for name in (method.loss_name, "validation"))
            engine.watch.after_round(label, now.n_rounds, loss, held_out, pace())
            if engine.watch.has_stopped:  # what follows is no part of the fit that would resume
                engine.journal.close()
        bar.total = now.n_rounds
    return now


def _migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Migrate an entry of checkpoint format 1, which had one form for epochs and one for L-BFGS."""
    if "n_stalled" in saved:
        return {
            "parameters": saved["state"][0],
            "state": {name: saved[name] for name in ("state", "n_steps", "rate")},
            "history": saved["history"],
            "n_rounds": len(saved["history"]["loss"]),
            "lowest": (saved["lowest"],),
            "best": saved["best"],
        }
    if "progress" in saved:
        then = saved.pop("progress")
        return {name: then[name] for name in ("history", "n_rounds", "lowest", "is_finished")} | {
            "parameters": {"encoder": then["encoder"], "head": then["head"]},
            "best": None if then["best"] is None else {"encoder": then["best"], "head": None},
            "state": saved | {name: then[name] for name in ("point", "n_steps")},
        }
    return saved
