"""The rows that a minibatch start learns from, and the few that the driver looks at."""

from contextlib import closing

from delm.data.dataset import Block
from delm.fitting.recipe import Job
from delm.fitting.reductions import Collect
from delm.fitting.sampling import Sample, most_sampled_rows, with_keys
from delm.fitting.training_data import TrainingData

BATCH_ROWS = 256
STEPS_PER_ITERATION = 100  # what one of `max_iter` allows
_MOST_ROWS, _MOST_VALUES = 2**15, 2**22


def draw_sample(job: Job, data: TrainingData) -> Block:
    """Bring rows from all over the data to the driver. Their weights stand for all the rows."""
    n_rows = min(_MOST_ROWS, BATCH_ROWS + _MOST_VALUES // (job.width + 4 * job.n_targets))
    if data.train.n_rows <= n_rows:
        return job.engine.reduce(data.train, Collect(n_rows), "Sampling").joined()
    with closing(data.shuffled(job.engine, job.seed)) as rows:
        rows.reserve(n_rows, is_exact=True)
        return job.engine.reduce(rows.sample(0, n_rows), Collect(2 * n_rows), None).joined()


def held_out_sample(job: Job, data: TrainingData) -> Block:
    """Bring the held-out rows to the driver: all, or a sample if they would take much memory."""
    rows = data.held_out
    assert rows is not None
    if rows.n_rows > (most := 2 * most_sampled_rows(rows.width + 4 * data.labelled.width)):
        return job.engine.reduce(rows.then(with_keys), Sample(most), None).rows()
    if not (blocks := job.engine.reduce(rows, Collect(rows.n_rows), None)):
        raise ValueError("No label of y_val occurs in y. Check that they are spelled alike.")
    return blocks.joined()
