"""A feature-extraction job: the workers write a model's activations for every row.

python cluster/extract.py model.zarr data.zarr features.zarr --checkpoint progress
"""

import deploy

import delm


def main():
    parser = deploy.parser(__doc__)
    parser.add_argument("model", help="a saved model")
    parser.add_argument("data", help="a zarr dataset that every worker can read")
    parser.add_argument("features", help="a path or URL that every worker can write")
    parser.add_argument("--layer", type=int, default=-1)
    arguments = parser.parse_args()

    X, _ = delm.open_dataset(arguments.data, y=None)
    features = delm.load(arguments.model).transform(X, layer=arguments.layer)
    with deploy.workers(arguments):
        delm.write_array(
            arguments.features, features, checkpoint=arguments.checkpoint, verbose=True
        )


if __name__ == "__main__":
    main()
