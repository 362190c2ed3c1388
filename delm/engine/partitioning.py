"""The resources that determine how rows are split up, and so the rounding of a job's result."""

from dataclasses import dataclass
from typing import Self

from delm.engine.calls import Process
from delm.input_types import Json


@dataclass(frozen=True)
class Partitioning:
    """The processes that a job's passes are planned for. A resumed job keeps its original ones."""

    processes: tuple[Process, ...]
    copies_state: bool  # a task works on a copy of its accumulator, because it may run twice
    is_accelerated: bool = False  # each process computes on a GPU
    is_elastic: bool = False  # lanes depend on the data's shape, not the workers, if memory allows

    @property
    def memory(self) -> int:
        """The bytes that delm may allocate in the process with the least memory."""
        return min(process.memory for process in self.processes)

    def stored(self) -> Json:
        return {
            "processes": [[process.threads, process.memory] for process in self.processes],
            "copies_state": self.copies_state,
            "is_accelerated": self.is_accelerated,
            "is_elastic": self.is_elastic,
        }

    @classmethod
    def restored(cls, stored: Json) -> Self:
        processes: Json = {"processes": tuple(Process(*p) for p in stored["processes"])}
        return cls(**stored | processes)
