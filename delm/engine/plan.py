"""Planning a pass over the data: how its rows are split up to fit in memory and run in parallel.

A *lane* is a contiguous range of rows with one accumulator (*state*). Lanes run in parallel.
A *segment* is the part of a lane that one task processes. A *tile* is the rows multiplied at once.
A *tree* is a group of lanes whose states are merged pairwise; the trees' results are added in turn.
A *stage* is the part of a tree that is processed between two saves of a checkpoint.

On a cluster a plan is *elastic*: one tree of many lanes, which depend on the data's shape and not
on the workers. On threads, or if memory cannot hold the states that are waiting to be merged, each
tree has just one lane for each thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil, log2, sqrt

from delm.data.dataset import Dataset, Source
from delm.engine.calls import Process

SMALLEST_TILE = 64
# The least arithmetic for which an extra lane is worthwhile.
_LANE_FLOPS = 2e8
# A segment is a few seconds of work: the step of the progress bar, and the wait for Ctrl-C.
_SEGMENT_FLOPS = 3e11
# A stage is the most work that a crash can lose: some minutes, or seconds with a checkpoint.
_STAGE_FLOPS = 3e13
_SAVED_STAGE_FLOPS = 6e11
_STAGE_FLOPS_PER_STATE_BYTE = 1e4
_MAX_SEGMENTS = 100
# An elastic lane needs enough work to justify its own state, and rereading its boundary chunk.
# Allocating and merging one byte of state takes as long as about 250 flops of a matrix product.
_LANE_FLOPS_PER_STATE_BYTE, _LANE_FLOPS_PER_CHUNK_BYTE = 2000, 1200
_MIN_CACHED_ROWS = 512
_TRAVELLING_BYTES = 64 * 2**20
_TILE_BYTES = 256 * 2**20
_FLOPS_PER_BYTE_READ = 50
# A GPU is about this many times faster, and needs tiles this many times longer.
_ACCELERATION, _LONGER_TILES = 100, 8
# With a GPU the lanes only read rows and queue work, and more lanes would just wait for the GIL.
_MAX_FEEDING_LANES = 8


@dataclass(frozen=True)
class Cost:
    """The memory and arithmetic that a reduction needs, excluding the dataset's transformations."""

    state_bytes: int = 0  # one accumulator
    work_bytes: int = 0  # parameters and temporaries of fixed size
    row_bytes: int = 0  # temporaries for each row of a tile
    row_flops: int = 0
    tile_rows: int = 1024  # the best number of rows to process at once, if memory allows


@dataclass(frozen=True)
class Plan:
    """The split of a pass into parallel lanes. `lanes[i]` lists the row range of each of its tasks.

    Attributes
    ----------
    lane_bytes, waiting_bytes
        One lane's peak memory, and a process's other memory, such as states waiting to be merged.
    is_light
        Whether the pass has too little arithmetic to gain from BLAS threads.
    stage_segments
        The number of segments (row ranges) that a thread processes between two checkpoints.
    most_threads, task_lanes
        The most threads that a process may use, and the most lanes per thread in one task.
    lane_flops, state_bytes
        The arithmetic of one lane, and the size of its accumulator.
    """

    lanes: list[list[tuple[int, int]]]
    tile_rows: int
    lane_bytes: int
    is_light: bool
    stage_segments: int
    is_elastic: bool = False
    waiting_bytes: int = 0
    most_threads: int | None = None
    task_lanes: int = 1
    lane_flops: float = 1
    state_bytes: int = 0

    def threads(self, process: Process) -> int:
        """Return how many lanes `process` can run at once, given its threads and memory."""
        fitting = (process.memory - self.waiting_bytes) // self.lane_bytes
        return max(1, min(fitting, process.threads, self.most_threads or fitting))

    @cached_property
    def trees(self) -> list[list[list[tuple[int, int]]]]:
        """The plan's row ranges by tree, then by lane. The trees are processed in turn."""
        starts = range(0, max(map(len, self.lanes)), self.stage_segments)
        return [
            [segments[i : i + self.stage_segments] for segments in self.lanes if segments[i:]]
            for i in starts
        ]

    def stage_lanes(self, n_threads: int) -> int:
        """Return how many lanes run between two checkpoints, given `n_threads` in total."""
        if not self.is_elastic:
            return len(self.lanes)
        return power_of_two(2 * max(2, self.stage_segments) * n_threads)

    @property
    def is_long(self) -> bool:
        """Whether the pass may have several stages, so that checkpointing it is worthwhile."""
        return len(self.lanes) > self.stage_segments if self.is_elastic else len(self.trees) > 1

    @property
    def cuts(self) -> list[int]:
        """A signature of how the rows are split, which must match for a pass to be resumed."""
        if self.is_elastic:
            return [len(self.lanes), self.tile_rows, self.n_rows]
        return [*(segments[-1][1] for segments in self.trees[0]), len(self.trees)]

    @property
    def n_rows(self) -> int:
        return sum(segments[-1][1] - segments[0][0] for segments in self.lanes)


def require_memory(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise MemoryError(
            f"{what} needs {_size(needed)} of memory, but {_size(available)} is available. {remedy}"
        )


def _size(n_bytes: int) -> str:
    unit, name = (1e9, "GB") if n_bytes >= 1e9 else (1e6, "MB")
    return f"{n_bytes / unit:,.1f} {name} ({n_bytes:,} bytes)"


def make_plan(
    dataset: Dataset,
    cost: Cost,
    processes: Sequence[Process],
    taken_bytes: int = 0,
    *,
    copies_state: bool,
    is_accelerated: bool = False,
    is_elastic: bool = False,
    exact_tiles: bool = False,
    segment_rows: int | None = None,
    is_saved: bool = False,
    rows: range | None = None,
    most_lanes: int | None = None,
    n_lanes: int | None = None,
) -> Plan:
    """Split a pass into lanes, tasks and tiles, given that each process already uses `taken_bytes`.

    Parameters
    ----------
    copies_state
        Whether a task works on a copy of the accumulator, so that a merge holds three.
    is_accelerated
        Whether each process computes on a GPU.
    is_elastic
        Whether to make the split independent of the workers, if memory allows.
    exact_tiles
        Split only at multiples of `cost.tile_rows`, as writing whole chunks requires.
    segment_rows
        Limit each task to this many rows, not by its arithmetic. Even light work uses every lane.
    is_saved
        Whether a checkpoint saves the result of each stage.
    rows
        The range of rows to process, if not all.
    most_lanes
        A limit, for work whose accumulators stay on their workers. The plan is then never elastic.
    n_lanes
        A power of two, for work whose result depends on the lanes. The plan is then always elastic.
    """
    rows = range(dataset.n_rows) if rows is None else rows
    source = dataset.source
    layers = dataset.layers
    n_rows = len(rows)
    row_bytes = cost.row_bytes + 3 * source.row_bytes
    row_bytes += max(
        ((layer.widest + min(layer.shape)) * layer.dtype.itemsize for layer in layers), default=0
    )
    row_flops = cost.row_flops + sum(layer.flops for layer in layers)
    row_flops += _FLOPS_PER_BYTE_READ * source.width
    fixed_bytes = (
        (3 if copies_state else 1) * cost.state_bytes
        + cost.work_bytes
        + sum(array.nbytes for layer in layers for array in layer.arrays().values())
        + 3 * source.chunk_bytes  # the previous chunk, and the next before and after decoding
    )

    tile_bytes, most_threads = _TILE_BYTES, None
    if is_accelerated and not exact_tiles:
        tile_bytes = _LONGER_TILES * _TILE_BYTES
        cost = replace(cost, tile_rows=_LONGER_TILES * cost.tile_rows)
        most_threads = _MAX_FEEDING_LANES if source.chunk_bytes else 1  # 1 if nothing is read
        processes = [replace(p, threads=min(p.threads, most_threads)) for p in processes]
        reading = _FLOPS_PER_BYTE_READ * source.width
        row_flops = reading + (row_flops - reading) // _ACCELERATION

    memory = min(process.memory for process in processes) - taken_bytes
    fewest = max(1, min(SMALLEST_TILE, _TILE_BYTES // 16 // row_bytes))  # for very wide rows
    smallest_tile = min(n_rows, cost.tile_rows if exact_tiles else fewest)
    require_memory(
        fixed_bytes + smallest_tile * row_bytes,
        memory,
        "One task",
        "Use fewer hidden units, more memory, or smaller chunks: "
        f"reading them now takes {_size(source.chunk_bytes)} at a time.",
    )
    least_lane_bytes = fixed_bytes + min(cost.tile_rows, 4 * smallest_tile) * row_bytes

    stage_flops = _SAVED_STAGE_FLOPS if is_saved else _STAGE_FLOPS
    stage_rows = max(stage_flops, _STAGE_FLOPS_PER_STATE_BYTE * cost.state_bytes) / row_flops
    longest = segment_rows
    if longest is None:
        segment_flops = _SEGMENT_FLOPS * (3 if copies_state else 1)  # to pay for the copy
        longest = int(min(segment_flops / row_flops, stage_rows))
        longest = max(longest, 4 * source.chunk_rows)  # a chunk on a boundary is read twice
    if source.travels:
        longest = min(longest, _TRAVELLING_BYTES // source.row_bytes)

    most_pieces = _ceil(n_rows, cost.tile_rows) if exact_tiles else n_rows // SMALLEST_TILE
    wanted = _elastic_lanes(source, n_rows, row_flops, cost.state_bytes, segment_rows is not None)
    wanted = max(wanted, 2 * _ceil(n_rows, max(1, longest)) - 1)
    is_given = n_lanes is not None
    n_lanes = n_lanes or power_of_two(min(wanted, most_pieces, source.n_pieces))
    # Consecutive lanes leave at most two unmerged subtrees of each size.
    waiting_bytes = 2 * max(0, int(log2(n_lanes)) - 1) * cost.state_bytes
    is_elastic &= most_lanes is None and (
        n_lanes == 1 or waiting_bytes <= (memory - least_lane_bytes) // 2
    )
    memory -= waiting_bytes * is_elastic
    is_elastic |= is_given
    # Lanes are assigned round-robin, so every process takes as many as the smallest one can.
    per_process = max(1, min(memory // least_lane_bytes, *(p.threads for p in processes)))
    if not is_elastic:
        worthwhile = n_rows // 256 if segment_rows else int(n_rows * row_flops / _LANE_FLOPS)
        if is_accelerated:  # every accelerator gets a lane, and none gets short tiles
            worthwhile = max(len(processes), min(worthwhile, n_rows // (segment_rows or 4096)))
        n_lanes = max(1, min(per_process * len(processes), worthwhile, n_rows // SMALLEST_TILE))
        n_lanes = min(n_lanes, most_lanes or n_lanes)

    if exact_tiles:
        tile_rows = cost.tile_rows
        n_tiles = _ceil(n_rows, cost.tile_rows)
        edges = [min(n_rows, n_tiles * i // n_lanes * tile_rows) for i in range(n_lanes + 1)]
    else:
        room = min(tile_bytes, memory // per_process - fixed_bytes)
        tile_rows = even_size(
            _ceil(n_rows, n_lanes), max(1, min(cost.tile_rows, room // row_bytes))
        )
        edges = [n_rows * i // n_lanes for i in range(n_lanes + 1)]

    edges = [rows.start + edge for edge in edges]
    lane_rows = max(1, _ceil(n_rows, n_lanes))
    step = n_rows + 1 if is_elastic else tile_rows * max(1, longest // tile_rows)
    stage_segments = ceil(stage_rows / lane_rows)
    if not is_elastic:  # on a cluster, one task takes all of a lane's rows in a tree
        most_segments = 1 if copies_state and source.travels else _MAX_SEGMENTS
        stage_segments = max(1, min(round(stage_rows / step), most_segments))
        lane_rows = min(lane_rows, stage_segments * step)
    return Plan(
        lanes=[list(pairwise([*range(a, b, step), b])) for a, b in pairwise(edges) if a < b],
        tile_rows=tile_rows,
        lane_bytes=fixed_bytes + tile_rows * row_bytes,
        is_light=n_rows * row_flops < 2 * _LANE_FLOPS,
        stage_segments=stage_segments,
        is_elastic=is_elastic,
        waiting_bytes=waiting_bytes * is_elastic + taken_bytes,
        most_threads=most_threads if is_elastic else per_process,
        task_lanes=max(1, longest // lane_rows) if is_elastic else 1,
        lane_flops=lane_rows * row_flops,
        state_bytes=cost.state_bytes,
    )


def _elastic_lanes(
    source: Source, n_rows: int, row_flops: int, state_bytes: int, is_cached: bool
) -> float:
    """Choose how many parallel row ranges a pass is worth, regardless of the number of workers.

    More lanes can use more threads, but each adds overhead. The square roots balance the two.
    """
    if is_cached:  # later passes reuse these lanes, and their cost is not known yet
        return min(n_rows / _MIN_CACHED_ROWS, sqrt(n_rows) / 4)
    flops = n_rows * row_flops
    reading = min(
        _LANE_FLOPS_PER_CHUNK_BYTE * source.chunk_bytes, 4 * source.chunk_rows * row_flops
    )
    worthwhile = flops / max(1, _LANE_FLOPS_PER_STATE_BYTE * state_bytes, reading)
    return min(max(4, worthwhile), flops / _LANE_FLOPS, 8 * sqrt(flops / _LANE_FLOPS))


def power_of_two(most: float) -> int:
    """Return the largest power of two that is at most `most`, and at least 1."""
    return 1 << max(1, int(most)).bit_length() - 1


def even_size(total: int, most: int) -> int:
    """Return the size that splits `total` evenly into the fewest pieces of at most `most`."""
    return _ceil(total, _ceil(total, most))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
