"""The bounded sample of the rows that a minibatch start trains on."""

from dataclasses import replace

from delm.data.dataset import Block, Dataset
from delm.fitting.forecast import Work, reading
from delm.fitting.recipe import Job
from delm.fitting.reductions import Collect
from delm.fitting.sampling import Sample, Thin, most_sampled_rows, with_keys
from delm.fitting.survey import TrainingData

BATCH_ROWS = 256
STEPS_PER_ITERATION = 100  # what one of `max_iter` allows
_MOST_ROWS, _MOST_BYTES = 2**19, 2**27


def sampled_share(job: Job) -> float:
    """The share of the rows that the start holds in memory."""
    row_bytes = (
        job.width * max(job.rows.dtype.itemsize, 4 * job.is_preprocessed)
        + 8 * job.n_targets * (job.task != "classification")
        + 16
    )
    n_held = min(_MOST_ROWS, max(BATCH_ROWS, sample_bytes(job) // row_bytes))
    return min(1, n_held / job.n_augmented_rows)


def sample_bytes(job: Job) -> int:
    return min(_MOST_BYTES, job.engine.partitioning.memory // 8)


def start_works(job: Job, name: str, n_weights: int, n_steps: int) -> list[Work]:
    job.engine.require(3 * sample_bytes(job) + 40 * n_weights, f"Starting {n_weights:,} weights")
    flops = 6 * n_weights * BATCH_ROWS * n_steps
    return [replace(reading(f"{name}: minibatch start", 1, job.width), driver_flops=flops / 2)]


def thinned(data: TrainingData, share: float) -> Dataset:
    """That share of the training rows, with weights that stand for them all."""
    if share == 1:
        return data.train
    return data.train.then(Thin(share, data.mean_row_weight, 1 / share))


def draw_sample(job: Job, data: TrainingData) -> Block:
    """Draw rows from all over the data, in one pass. Their weights stand for all the rows."""
    share = sampled_share(job)
    rows = thinned(data, share)
    blocks = job.engine.reduce(rows, Collect(int(2 * share * rows.n_rows)), "Sampling")
    # A few distinct rows that repeat very often may all have been passed over.
    return blocks.joined() if blocks else data.sample  # type: ignore[return-value]


def held_out_sample(job: Job, data: TrainingData) -> Block:
    """Bring the held-out rows to the driver: all, or a sample if they would take much memory."""
    rows = data.held_out
    assert rows is not None
    if rows.n_rows > (most := 2 * most_sampled_rows(rows.width + 4 * data.labelled.width)):
        return job.engine.reduce(rows.then(with_keys), Sample(most), None).rows()
    if not (blocks := job.engine.reduce(rows, Collect(rows.n_rows), None)):
        raise ValueError("No label of y_val occurs in y. Check that they are spelled alike.")
    return blocks.joined()
