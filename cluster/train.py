"""A training job: fit an MLMO-ELM on a Dask cluster, save it, and score it.

    python cluster/train.py train.zarr model.zarr --test test.zarr --scheduler tls://HOST:8786

Without --scheduler it starts worker processes on this machine. Copy it, and edit `build_model`.
"""

import argparse
from contextlib import ExitStack

import fsspec
from distributed import Client, LocalCluster

import delm


def build_model(hidden, seed):
    return delm.MLMOELMClassifier(hidden_layer_sizes=hidden, random_state=seed, verbose=True)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", help="a zarr dataset that every worker can read")
    parser.add_argument("model", help="where to save the model")
    parser.add_argument("--test", help="a zarr dataset to score")
    parser.add_argument("--hidden", type=int, nargs="+", default=[200, 3000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scheduler", help="the address of a running Dask scheduler")
    parser.add_argument("--workers", type=int, default=2, help="how many to start or wait for")
    parser.add_argument("--scratch", help="a shared folder for caches too large for memory")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    # Before the long part, find any mistake in the paths.
    train = delm.open_dataset(arguments.train)
    test = arguments.test and delm.open_dataset(arguments.test)
    filesystem, path = fsspec.url_to_fs(arguments.model)
    if filesystem.exists(path):
        raise SystemExit(f"{arguments.model} exists. Choose another path.")

    with ExitStack() as stack:
        cluster = arguments.scheduler or stack.enter_context(
            LocalCluster(
                n_workers=arguments.workers, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            )
        )
        client = stack.enter_context(Client(cluster))
        client.wait_for_workers(arguments.workers)  # a fit is planned for the workers it finds
        with delm.config(scratch=arguments.scratch):
            model = build_model(arguments.hidden, arguments.seed).fit(*train)
        model.save(arguments.model)
        if test:
            print(f"Test accuracy: {model.score(*test):.2%}")


if __name__ == "__main__":
    main()
