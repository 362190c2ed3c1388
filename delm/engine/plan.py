"""The memory plan: how a pass is cut into lanes, segments and tiles.

A *lane* is a contiguous range of rows with one accumulator. Lanes run side by side.
A *segment* is the part of a lane that one task folds. A *tile* is the rows multiplied at once.
The states of some lanes merge up a *tree*, and the driver adds up the trees' results in turn.
A *stage* is the part of a tree that is folded between two saves.

On a cluster a plan is *elastic*: it is one tree of many lanes, cut from the data's shape alone.
On threads, or where memory has no room for the states that wait to merge, each tree has just one
lane for each thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil, log2, sqrt

from delm.data.dataset import Dataset, Source
from delm.engine.calls import Process

SMALLEST_TILE = 64
# A pass with less arithmetic than this per lane gains nothing from another lane.
_LANE_FLOPS = 2e8
# A segment is a few seconds of work: the step of the progress bar, and the wait for Ctrl-C.
_SEGMENT_FLOPS = 3e11
# A stage is what a death can cost: some minutes, or seconds where a checkpoint is to save it.
_STAGE_FLOPS = 3e13
_SAVED_STAGE_FLOPS = 6e11
_STAGE_FLOPS_PER_STATE_BYTE = 1e4
_MOST_SEGMENTS = 100
# An elastic lane must pay for a state of its own, and for reading the chunk at its edge again.
# Faulting in a state's byte and merging it takes as long as about 250 operations of a product.
_LANE_FLOPS_PER_STATE_BYTE, _LANE_FLOPS_PER_CHUNK_BYTE = 2000, 1200
_LEAST_CACHED_ROWS = 512
_TRAVELLING_BYTES = 64 * 2**20
_TILE_BYTES = 256 * 2**20
_FLOPS_PER_BYTE_READ = 50
# An accelerator does this much more in the same time, and needs tiles this much longer.
_ACCELERATION, _LONGER_TILES = 100, 8
# There the lanes only read and queue work, and more than this many would wait for Python's lock.
_MOST_FEEDING_LANES = 8


@dataclass(frozen=True)
class Cost:
    """What a reduction needs, beyond what its dataset's steps need.

    Attributes
    ----------
    state_bytes
        One accumulator.
    work_bytes
        Parameters and temporaries that do not grow with the tile.
    row_bytes, row_flops
        Temporaries and arithmetic for each row of a tile.
    tile_rows
        The best tile, if memory allows.
    """

    state_bytes: int = 0
    work_bytes: int = 0
    row_bytes: int = 0
    row_flops: int = 0
    tile_rows: int = 1024


@dataclass(frozen=True)
class Plan:
    """`lanes[i]` lists lane i's segments as row ranges.

    Attributes
    ----------
    lane_bytes, waiting_bytes
        One lane's peak, and what a process holds beside its lanes, such as states yet to merge.
    stage_segments
        The segments that a thread folds in a stage.
    most_threads, task_lanes, lane_flops, state_bytes
        The threads that a process may use, the most lanes that each folds in one task, a
        lane's arithmetic, and its state.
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
        """Count the lanes that a process can fold at once."""
        fitting = (process.memory - self.waiting_bytes) // self.lane_bytes
        return max(1, min(fitting, process.threads, self.most_threads or fitting))

    @cached_property
    def trees(self) -> list[list[list[tuple[int, int]]]]:
        """Each tree's lanes."""
        starts = range(0, max(map(len, self.lanes)), self.stage_segments)
        return [
            [segments[i : i + self.stage_segments] for segments in self.lanes if segments[i:]]
            for i in starts
        ]

    def stage_lanes(self, n_threads: int) -> int:
        """Count the lanes of a stage, on that many threads in all."""
        if not self.is_elastic:
            return len(self.lanes)
        return power_of_two(2 * max(2, self.stage_segments) * n_threads)

    @property
    def is_long(self) -> bool:
        """Whether it may have several stages."""
        return len(self.lanes) > self.stage_segments if self.is_elastic else len(self.trees) > 1

    @property
    def cuts(self) -> list[int]:
        """What tells a checkpoint that a pass is cut as before."""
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
    """Cut a pass, for processes that each hold `taken_bytes` already.

    Parameters
    ----------
    copies_state
        Whether a segment works on a copy of the accumulator, and a merge on a third.
    is_accelerated
        Whether each process does its arithmetic on an accelerator.
    is_elastic
        Whether to make an elastic plan, if there is room for the states that wait to merge.
    exact_tiles
        Cut only at multiples of `cost.tile_rows`, as writing whole chunks requires.
    segment_rows
        Bound the segments by this, and not by their work, and use every lane even for light work.
    is_saved
        Whether a checkpoint saves the result of each stage.
    rows
        Only these rows.
    most_lanes
        For work whose lanes stay on their workers. It is never elastic.
    n_lanes
        A power of two, for work whose result depends on its lanes. It is always elastic.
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
        + 3 * source.chunk_bytes  # the last chunk, and the next both packed and unpacked
    )

    tile_bytes, most_threads = _TILE_BYTES, None
    if is_accelerated and not exact_tiles:
        tile_bytes = _LONGER_TILES * _TILE_BYTES
        cost = replace(cost, tile_rows=_LONGER_TILES * cost.tile_rows)
        most_threads = _MOST_FEEDING_LANES if source.chunk_bytes else 1  # or nothing is read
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
    # A run of lanes leaves at most two subtrees of each size.
    waiting_bytes = 2 * max(0, int(log2(n_lanes)) - 1) * cost.state_bytes
    is_elastic &= most_lanes is None and (
        n_lanes == 1 or waiting_bytes <= (memory - least_lane_bytes) // 2
    )
    memory -= waiting_bytes * is_elastic
    is_elastic |= is_given
    # Lanes are dealt to the processes in turn, so each takes as many as the smallest can.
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
        most_segments = 1 if copies_state and source.travels else _MOST_SEGMENTS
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
    """Count the lanes that the work is worth, whatever the workers.

    More lanes can use more threads, but each costs the driver a moment. Square roots balance that.
    """
    if is_cached:  # for passes whose work is not known yet
        return min(n_rows / _LEAST_CACHED_ROWS, sqrt(n_rows) / 4)
    flops = n_rows * row_flops
    reading = min(
        _LANE_FLOPS_PER_CHUNK_BYTE * source.chunk_bytes, 4 * source.chunk_rows * row_flops
    )
    worthwhile = flops / max(1, _LANE_FLOPS_PER_STATE_BYTE * state_bytes, reading)
    return min(max(4, worthwhile), flops / _LANE_FLOPS, 8 * sqrt(flops / _LANE_FLOPS))


def power_of_two(most: float) -> int:
    """Give the largest that is not above `most`, or 1."""
    return 1 << max(1, int(most)).bit_length() - 1


def even_size(total: int, most: int) -> int:
    """The size of equal pieces of `total`, as large as `most` allows."""
    return _ceil(total, _ceil(total, most))


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
