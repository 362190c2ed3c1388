"""30,000 units on MNIST, on four workers limited to 3 GB each.

python benchmarks/width.py [UNITS]
"""

import os
import sys
import tempfile

from common import in_fresh_process, machine, peak_memory, seconds

import delm
from delm.cli.options import local_cluster


def train(path, n_units):
    model = delm.ELMClassifier(n_units, alpha=100, random_state=0, verbose=True)
    with local_cluster(4, threads=1, memory_limit="3GB") as client:
        workers = client.run(os.getpid)
        took = seconds(lambda: model.fit(*delm.open_dataset(path)))
        peaks = [peak_memory(pid) for pid in client.run(os.getpid).values()]
        n_lost = len(set(workers) - set(client.run(os.getpid)))
    return (
        f"{n_units:,} units: {took:.0f} s in {model.output_weights_.dtype}, "
        f"driver {peak_memory() / 1e9:.2f} GB (target 2), "
        f"largest worker {max(peaks) / 1e9:.2f} GB, {n_lost} workers lost, "
        f"test accuracy {model.score(*delm.datasets.load_mnist('test')):.2%}"
    )


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        delm.write_dataset(f"{folder}/mnist", *delm.datasets.load_mnist())
        print(in_fresh_process(train, f"{folder}/mnist", int((sys.argv[1:] or [30_000])[0])))
