"""Training the steps of a recipe in turn, each on the output of those below it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from delm.engine.cache import cached
from delm.fitting.planning import steps_of
from delm.fitting.recipe import (
    Finished,
    Job,
    Recipe,
    Trained,
    Trainer,
)
from delm.fitting.training_data import TrainingData
from delm.layers import Chain


@dataclass(frozen=True)
class Training:
    """Trained layers, what each trainer found, and the head's result.

    `data` is the first layer's input, with the folds that the head has scores for.
    """

    data: TrainingData
    chains: list[Chain]
    results: list[tuple[Trainer, Job, dict[str, Any]]]
    finished: Finished | None

    @property
    def decoder(self) -> Chain:
        """The layers from the last hidden layer back to the input, if the trainers found any."""
        found = (findings for *_, findings in self.results[::-1])
        return tuple(each[k] for each in found for k in ("decoder", "expander") if k in each)

    def attributes(self, recipe: Recipe) -> dict[str, Any]:
        """Collect the trainers' reports as fitted attributes. A stack lists them layer by layer."""
        attributes: dict[str, Any] = {}
        for trainer, job, findings in self.results:
            reports = trainer.report(job, findings)
            for report in reports if isinstance(reports, list) else [reports]:
                for name, value in report.items():
                    if name in ("n_iter_", "start_"):  # which describe a stack as a whole
                        attributes[name] = max(value, attributes.get(name, value))
                    elif recipe.is_stack:
                        attributes.setdefault(name, []).append(value)
                    else:
                        attributes[name] = value
        return attributes


def train_steps(job: Job, given: TrainingData) -> Training:
    """Train each step on the output of those below."""
    data = given.on(given.folds) if job.recipe.uses_labels else given
    engine = job.engine
    chains = list[Chain]()
    results = list[Any]()
    finished = None
    target_bytes = 0 if data.targets is None else data.targets.row_bytes
    n_applied = 0
    with ExitStack() as current:
        for step, own, is_cached in steps_of(job):
            # A head computes the last hidden layer itself, so that it may change its precision.
            lower = chains if isinstance(step, Trainer) else chains[:-1]
            data = data.then(*sum(lower[n_applied:], start=()))
            n_applied = len(lower)
            if is_cached:  # the user's own rows are stored already, so they never go to disk
                cache = cached(
                    engine, data.train, target_bytes, "Caching", to_disk=bool(data.train.layers)
                )
                with current.pop_all():  # frees the layer below, once this one is cached
                    data = data.read_from(current.enter_context(cache))
            if isinstance(step, Trainer):
                # Layers from a checkpoint may have another width than the recipe now gives.
                own = replace(own, below=replace(own.below, width=data.train.width))
                trained = _remembered(step, own, data)
                chains += trained.chains
                results.append((step, own, trained.findings))
            else:
                engine.journal.enter("readout")
                finished = step.fit(own, data, chains[-1], results[-1][2])
                chains[-1] = finished.hidden
    if finished and finished.targets:
        given = replace(given, targets=finished.targets, folds=given.folds[: len(finished.scores)])
    return Training(given, chains, results, finished)


def _remembered(trainer: Trainer, job: Job, data: TrainingData) -> Trained:
    if not trainer.is_remembered:
        return trainer.train(job, data)

    def entry() -> dict[str, Any]:
        trained = trainer.train(job, data)
        return {"chain": trained.chains[0], "findings": trained.findings}

    stored = job.engine.journal.remembered(f"layer-{job.depth}", entry)
    job.engine.journal.discard(f"progress-{job.depth}")
    return Trained([tuple(stored["chain"])], stored["findings"])
