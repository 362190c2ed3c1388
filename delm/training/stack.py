"""Greedy layer-wise training, with each finished layer's output computed once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from delm.engine.cache import cached
from delm.engine.passes import Engine
from delm.layers import Chain
from delm.training.survey import TrainingData

# Given the layer's input, its chain: any scaling, then the layer itself.
Trainer = Callable[[TrainingData], Chain]


@dataclass
class Fixed:
    """The trainer of a layer that is already made."""

    chain: Chain

    def __call__(self, data: TrainingData) -> Chain:
        return self.chain


@contextmanager
def trained_stack(
    engine: Engine,
    data: TrainingData,
    trainers: Sequence[Trainer],
    iterates: bool = False,
    caches: bool = True,
) -> Iterator[tuple[list[Chain], TrainingData]]:
    """Train each layer on the output of those below. Gives the chains, and the last one's input.

    The user's own rows are already stored. They are cached only if the trainer `iterates`, and only
    in memory.
    """
    chains: list[Chain] = []
    target_bytes = 0 if data.targets is None else data.targets.row_bytes
    with ExitStack() as current:
        for trainer in trainers:
            data = data.then(*chains[-1]) if chains else data
            if caches and (chains or iterates):
                is_computed = bool(data.train.layers)
                cache = cached(engine, data.train, target_bytes, "Caching", to_disk=is_computed)
                with current.pop_all():  # frees the layer below, once this one is cached
                    data = replace(data, train=current.enter_context(cache))
            chains.append(_trained(engine, trainer, data, len(chains)))
        engine.journal.enter("readout")
        yield chains, data


def _trained(engine: Engine, trainer: Any, data: TrainingData, depth: int) -> Chain:
    """A trainer is a dataclass. What it finds, besides the chain, is in fields that it sets."""

    def train() -> dict[str, Any]:
        chain = trainer(data)
        findings = [field.name for field in fields(trainer) if not field.init]
        return {
            "chain": chain,
            "findings": {k: v for k, v in vars(trainer).items() if k in findings},
        }

    entry = engine.journal.remembered(f"layer-{depth}", train)
    engine.journal.discard(f"progress-{depth}")
    vars(trainer).update(entry["findings"])
    return tuple(entry["chain"])
