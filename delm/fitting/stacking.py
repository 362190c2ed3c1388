"""Train the steps of a recipe in order, each on the output of the layers before it."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace

from delm.engine.cache import cached
from delm.fitting.planning import steps_of
from delm.fitting.recipe import Job, Trainer
from delm.fitting.results import HeadResult, Trained
from delm.fitting.training_data import TrainingData
from delm.input_types import Json
from delm.layers import Chain
from delm.storage.migrations import upgraded_layer


@dataclass(frozen=True)
class Training:
    """The result of `train_steps`: the hidden layers, each trainer's result, and the head's.

    `data` is the first hidden layer's input, with only the folds that the head has scores for.
    """

    data: TrainingData
    chains: list[Chain]
    results: list[Trained]
    head: HeadResult | None

    @property
    def decoder(self) -> Chain:
        """The layers that map the last hidden layer back to the input, if the trainers fit any."""
        return sum((each.decoder for each in reversed(self.results)), start=())

    def attributes(self, is_stack: bool) -> Json:
        """Collect the trainers' fitted attributes, as per-layer lists if the model is a stack."""
        attributes: Json = {}
        for trained in self.results:
            for name, value in trained.attributes.items():
                if name in ("n_iter_", "start_"):  # one value for the whole stack
                    attributes.setdefault(name, value)
                    attributes[name] = max(value, attributes[name])
                elif is_stack:
                    attributes.setdefault(name, []).extend(deepcopy(value) for _ in trained.chains)
                else:
                    attributes[name] = value
        return attributes


def train_steps(job: Job, given: TrainingData) -> Training:
    """Train each hidden layer in turn and then the head, caching layer outputs where useful."""
    data = given.on(given.folds) if job.recipe.uses_labels else given
    engine = job.engine
    chains = list[Chain]()
    results = list[Trained]()
    head = None
    target_bytes = 0 if data.targets is None else data.targets.row_bytes
    n_applied = 0
    with ExitStack() as current:
        for step, own, is_cached in steps_of(job):
            # The head applies the last hidden layer itself, so that it can change its precision.
            lower = chains if isinstance(step, Trainer) else chains[:-1]
            data = data.then(*sum(lower[n_applied:], start=()))
            n_applied = len(lower)
            if is_cached:  # the user's X is stored already, so it is never copied to disk
                cache = cached(
                    engine, data.train, target_bytes, "Caching", to_disk=bool(data.train.layers)
                )
                with current.pop_all():  # frees the previous cache once the new one is filled
                    data = data.read_from(current.enter_context(cache))
            if isinstance(step, Trainer):
                # Layers loaded from a checkpoint may differ in width from what the recipe plans.
                own = replace(own, below=replace(own.below, width=data.train.width))
                trained = _train_or_resume(step, own, data)
                chains += trained.chains
                results.append(trained)
            else:
                engine.journal.enter("readout")
                head = step.fit(own, data, chains[-1], results[-1].output)
                chains[-1] = head.hidden
    if head and head.targets:
        given = replace(given, targets=head.targets, folds=given.folds[: len(head.scores)])
    return Training(given, chains, results, head)


def _train_or_resume(trainer: Trainer, job: Job, data: TrainingData) -> Trained:
    """Run `trainer` and checkpoint its result, or load the result if it was saved earlier."""
    if not trainer.is_checkpointed:
        return trainer.train(job, data)

    journal = job.engine.journal
    entry = journal.remembered(f"layer-{job.depth}", lambda: dict(vars(trainer.train(job, data))))
    journal.discard(f"progress-{job.depth}")
    return Trained(**upgraded_layer(entry))
