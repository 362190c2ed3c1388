"""How a job's rows are partitioned. That fixes its result. Executors only place the parts."""

from dataclasses import dataclass
from typing import Any, Self

from delm.data.dataset import Dataset
from delm.engine.calls import Process
from delm.engine.plan import Cost, Plan, make_plan


@dataclass(frozen=True)
class Partitioning:
    """The machines that a job's passes are cut for. A resumed job keeps those of its first run.

    Attributes
    ----------
    copies_state
        Whether a task works on a copy of its accumulator, because it may run twice.
    is_accelerated
        Whether each process does its arithmetic on an accelerator.
    is_elastic
        Whether lanes are cut from the data's shape alone, where memory allows.
    """

    processes: tuple[Process, ...]
    copies_state: bool
    is_accelerated: bool = False
    is_elastic: bool = False

    @property
    def memory(self) -> int:
        """That of the smallest process."""
        return min(process.memory for process in self.processes)

    def plan(self, dataset: Dataset, cost: Cost, taken_bytes: int, **options: Any) -> Plan:
        """Cut a pass, for processes that each hold `taken_bytes` already."""
        options |= {"copies_state": self.copies_state, "is_accelerated": self.is_accelerated}
        return make_plan(
            dataset, cost, self.processes, taken_bytes, is_elastic=self.is_elastic, **options
        )

    def stored(self) -> dict[str, Any]:
        return {
            "processes": [[process.threads, process.memory] for process in self.processes],
            "copies_state": self.copies_state,
            "is_accelerated": self.is_accelerated,
            "is_elastic": self.is_elastic,
        }

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> Self:
        processes: dict[str, Any] = {"processes": tuple(Process(*p) for p in stored["processes"])}
        return cls(**stored | processes)
