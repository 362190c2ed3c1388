"""A training job: fit an MLMO-ELM on a Dask cluster, save it, and score it.

    python cluster/train.py train.zarr model.zarr --test test.zarr --checkpoint progress

Copy this folder, and edit `build_model`.
"""

import deploy
import fsspec

import delm


def build_model(hidden, seed):
    return delm.MLMOELMClassifier(hidden_layer_sizes=hidden, random_state=seed, verbose=True)


def main():
    parser = deploy.parser(__doc__)
    parser.add_argument("train", help="a zarr dataset that every worker can read")
    parser.add_argument("model", help="where to save the model")
    parser.add_argument("--test", help="a zarr dataset to score")
    parser.add_argument("--hidden", type=int, nargs="+", default=[200, 3000])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    # Before the long part, find any mistake in the paths.
    train = delm.open_dataset(arguments.train)
    test = arguments.test and delm.open_dataset(arguments.test)
    filesystem, path = fsspec.url_to_fs(arguments.model)
    if filesystem.exists(path):
        raise SystemExit(f"{arguments.model} exists. Choose another path.")

    model = build_model(arguments.hidden, arguments.seed)
    with deploy.workers(arguments):
        model.set_params(checkpoint=arguments.checkpoint).fit(*train).save(arguments.model)
        if test:
            print(f"Test accuracy: {model.score(*test):.2%}")


if __name__ == "__main__":
    main()
