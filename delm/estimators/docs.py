"""Descriptions of the parameters and attributes that estimators share, each written once."""

import inspect
from textwrap import indent
from typing import TypeVar

Documented = TypeVar("Documented", bound=type)

_PER_LAYER = "In a stack, one value or one per layer."
_PER_STAGE = "One value, or one for each stage."

_ENTRIES = {
    "n_filters": ("int or sequence of int", "The number of filters, or that of each stage."),
    "filter_size": ("int or (height, width)", _PER_STAGE),
    "pool_size": (
        'int, (height, width) or "auto"',
        f'The pooling window. "auto" leaves about 6×6, or 8×8 if grey. {_PER_STAGE}',
    ),
    "padding": (
        'int, (height, width) or "auto"',
        f'Zeros around a stage\'s input. "auto" keeps the maps as large as that. {_PER_STAGE}',
    ),
    "pooling": ('{"sqrt", "mean", "max"}', '"sqrt" is the square root of the sum of squares.'),
    "pool_stride": ('int, (height, width) or "auto"', f'"auto" is half the window. {_PER_STAGE}'),
    "pool_padding": ("int or (height, width)", f"Zeros around the maps. {_PER_STAGE}"),
    "pool_power": ("float", "The pooled values are raised to this. Below 1 it evens them out."),
    "model": (
        "str or path",
        "An .onnx file or its folder, as a path or a URL, or a name on the Hugging Face hub.",
    ),
    "revision": ("str or None", "A branch, tag or commit on the hub. The fit pins its commit."),
    "output_name": (
        "str or None",
        'The network\'s output: by default its first, or "sentence_embedding".',
    ),
    "token_pooling": (
        '{"auto", "mean", "cls"}',
        'The mean of the tokens, or the first. "auto" follows the network\'s own settings,\n'
        "and else takes the mean.",
    ),
    "n_hidden": (
        "int",
        'The number of hidden units. For an ELM, "auto" picks it, 0 is the\n'
        "ridge alone, and None is the inputs themselves and random units: 1,000 in all or, from\n"
        "128 inputs, 1,000 more. Over an extractor it is 6,000, and beyond 4,096 inputs none.\n"
        "For an LRF-ELM, None is no random units.",
    ),
    "hidden_layer_sizes": (
        "sequence of int",
        'The number of units in each hidden layer. The last of an H-ELM may be "auto". For an\n'
        'MLMO-ELM, "auto" averages small networks whose sizes cross-validation chooses.',
    ),
    "max_hidden": ("int", 'The most units that a width of "auto" may come to.'),
    "activation": (
        '{"sigmoid", "tanh", "relu", "sine", "rbf", "identity"}',
        'The function g. "rbf" is exp(−γ‖x − c‖²) about a random centre c in a random layer,\n'
        "and exp(−z²) of the pre-activation z in a trained one. Where it is the default,\n"
        '"auto" is "relu" for layers that start together by minibatches, and else "sigmoid".',
    ),
    "weights": (
        "str",
        'How the weights are drawn: "gaussian", "orthogonal" or "auto", which leans towards the\n'
        "directions in which standardised rows of 128 to 5,000 columns, or patches, vary most,\n"
        "and gives an ELM on a table units that see one column or a few.\n"
        'A plain ELM also takes "masked" (each unit sees a rectangle of the image), "differences"\n'
        '(of two rows of different classes) and "masked-differences". Filters may also be\n'
        '"patches" (whitened patches of the images, which "auto" takes for grey or RGB),\n'
        '"autoencoder", or an array of shape (n_filters, height, width, channels).',
    ),
    "weight_scale": (
        'float or "auto"',
        "The spread of the pre-activations for standardised input. Larger values give more\n"
        'sharply curved features. "auto" suits the activation.',
    ),
    "standardize": (
        "bool",
        "Centre the columns and remove their units, without inflating those that are\n"
        "nearly always zero. In a table, also compress long tails, flag gaps, split dates, and\n"
        "give many categories their target means.",
    ),
    "features": (
        "estimator, dict or None",
        "One of delm's, such as `RocketFeatures` or `LRFFeatures`, whose layers go ahead of this\n"
        "model's and are saved with it. If it is fitted, it stays as it is. A dict gives some\n"
        "columns of a table a `TextFeatures` or a `PretrainedFeatures` each.",
    ),
    "image_shape": (
        "tuple or None",
        "For images in flat rows: (height, width), with any channels first or last.",
    ),
    "channels": (
        '{"auto", "first", "last"}',
        'Where the channels of an image or a series are. For an image, "auto" takes the one end\n'
        "that has at most four. For a series it takes the last, unless they outnumber the steps.",
    ),
    "augment": (
        "dict or None",
        'Also train on "copies" altered versions of each image, with a random "shift" of up to so\n'
        'many pixels, "rotation" of up to so many degrees, and left-right "flip". None is stored.',
    ),
    "missing": (
        '{"auto", "raise", "impute"}',
        'What a missing value in X does. "impute" puts the column\'s mean in its place, or counts\n'
        'it as a category. "auto" imputes in data frames, and raises in arrays.',
    ),
    "normalize_rows": ("bool", "For images: first give each row a mean of 0 and a variance of 1."),
    "whiten": ("bool", "For images: decorrelate the columns by ZCA, after any `normalize_rows`."),
    "alpha": (
        'float, list of float or "auto"',
        "The readout's ridge penalty, as in scikit-learn's Ridge. 0 gives the pseudoinverse.\n"
        '"auto" chooses it, and a list chooses among its values, without another pass.',
    ),
    "l1_ratio": (
        "float",
        "The share of the penalty that is L1, which makes the readout sparse. It is\n"
        "scikit-learn's ElasticNet, with alpha not divided by the number of rows.",
    ),
    "loss": (
        "str",
        'What the readout minimises, and any layers that learn from y. "squared_error" takes one\n'
        'pass. "huber" counts errors beyond twice the median linearly. "log_loss" is for labels.\n'
        '"poisson", "tweedie" and "gamma" predict counts or amounts as the exponential of the\n'
        'readout. "quantile" predicts one quantile. "auto" is "log_loss" for labels where layers\n'
        'start together by minibatches, and else "squared_error".',
    ),
    "power": ("float", 'For loss="tweedie": from 1, which is Poisson\'s, to 2, which is gamma.'),
    "quantile": (
        "float or list of float",
        'For loss="quantile": the share of the targets that should lie below. With an ascending\n'
        "list, `predict` gives a column for each, and they never cross.",
    ),
    "exposure": (
        "column name, int or None",
        "The column of X, such as years insured, over which the target is a total. Its logarithm\n"
        'is added to the score, and it is no feature. It needs "poisson", "tweedie" or "gamma".',
    ),
    "offset": (
        "column name, int or None",
        "A column of X that is added to the score, and is no feature: another model's prediction,\n"
        "its logarithm under a logarithmic link, or its log odds of the second of two classes.",
    ),
    "monotonic_cst": (
        "dict, array of shape (n_columns,) or None",
        "1 for each numeric column with which the prediction must never fall, and -1 for never\n"
        "rise. For two classes, that is the second's probability. It holds for every input, in\n"
        "an MLMO-ELM or with n_hidden=0.",
    ),
    "interactions": (
        '"auto", 0 or list of tuples of columns',
        "Combinations of categories, whole numbers and dates, each of whose values gets an effect\n"
        'on the score. "auto" searches a table for them if the sizes and the readout are left at\n'
        "their defaults. An effect stays only if it lowers the validation loss.",
    ),
    "class_weight": (
        'dict, "balanced" or None',
        'Multiplies the weight of each class\'s rows. "balanced" makes the classes weigh alike.',
    ),
    "keep_moments": (
        "bool",
        "Keep the L×L sums that `partial_fit`, `merge` and `forget` need after `fit`. The last\n"
        "hidden layer then computes in float64.",
    ),
    "forgetting_factor": (
        "float",
        "The weight of a row relative to the next, in `fit` and across `partial_fit`. At 0.999\n"
        "the model follows about the last 1,000 rows. The penalty does not fade.",
    ),
    "solver": (
        '{"auto", "direct", "dual", "cg"}',
        '"direct" solves a system as large as the last hidden layer, and "dual" one as large\n'
        'as the number of rows. "cg" iterates to `tol`, and pays for many rows of few columns.\n'
        '"auto" takes the cheapest, going by the shapes.',
    ),
    "feedback": (
        '{"plain", "direct", "sign", "backprop"}',
        '"plain" sends each layer\'s error to the one below through fixed random weights, and\n'
        '"direct" sends the output\'s to every layer. "sign" uses the forward weights\' signs.\n'
        '"backprop" is the true gradient.',
    ),
    "convolutions": (
        "sequence of (filters, size)",
        "Convolutional layers ahead of the dense ones, such as ((32, 3), (64, 3)). Each keeps the\n"
        "largest of every 2 × 2 block.",
    ),
    "learning_rate": (
        'float, or in MLMO-ELM "auto"',
        'In MLMO-ELM, the peak learning rate of the minibatch steps. "auto" is 0.025 for tables,\n'
        "and less for images and long runs. In feedback alignment, Adam's rate, which halves on\n"
        "a plateau. For conceptors, the rate of the adaptation.",
    ),
    "n_members": (
        'int or "auto"',
        "The number of networks that are averaged. Each is trained without one cross-validation\n"
        'fold. "auto" takes one of each useful size for each fold, and one for given sizes.',
    ),
    "dropout": (
        'float or "auto"',
        "The chance that a unit of the first hidden layer is switched off in a minibatch step.\n"
        '"auto" is 0, since other regularisers serve better on most tables.',
    ),
    "batch_size": ("int", "The rows in a minibatch."),
    "ridge_readout": ("bool", "Replace the trained output layer by a ridge readout."),
    "spectral_radius": ("float", "Of the recurrent weights. A larger one remembers for longer."),
    "bias_scale": ("float", "The spread of the biases."),
    "density": ("float", "The share of the recurrent weights that are not zero."),
    "leak_rate": ("float", "The share of the state that each step renews."),
    "washout": ("int", "The first steps of each sequence, whose states are not used."),
    "output": (
        '{"states", "last", "mean", "path"}',
        'Every state, the last, or their mean. "path" resamples a smooth fit of each sequence at\n'
        "`n_points`, and gives the state and the input at each.",
    ),
    "n_points": ("int", 'For output="path".'),
    "n_features": ("int", "The number of random features."),
    "aperture": (
        "float",
        'The a in C = R(R + I/a²)⁻¹. Where it is the default, "auto" takes the one at which ‖C‖²\n'
        "grows fastest with log a.",
    ),
    "conceptor": ("Conceptor or None", "Filter by this one, instead of that of the rows."),
    "evidence": (
        '{"positive", "negative", "combined", "refined"}',
        '"combined" adds the two, each scaled to span 0 to 1 across the classes. "refined" also\n'
        "counts the code as one more row of each class.",
    ),
    "adaptation": ('{"online", "fixed-point"}', "How each pattern's conceptor is found."),
    "loading_alpha": ("float", "The ridge penalty of the weights that stand in for the input."),
    "reconstruction_weight": (
        'float or "auto"',
        f'w_r. "auto" is 0 with labels and 1 without. {_PER_LAYER}',
    ),
    "distance_weight": (
        'float or "auto"',
        f'w_d. "auto" is 0 with labels and 1 without. {_PER_LAYER}',
    ),
    "start": (
        '{"auto", "random", "minibatch"}',
        '"random" trains layer by layer by L-BFGS, as the method was published. "minibatch" takes\n'
        "runs of up to 100·max_iter steps on the workers, and is many times quicker.\n"
        '"auto" is "minibatch" with the label term alone and early stopping.',
    ),
    "label_weight": ("float", f"w_l. {_PER_LAYER}"),
    "encoder_alpha": (
        "float",
        f'C_X, the penalty on the encoder. Where it is the default, "auto" sets it\n'
        f"from the data. {_PER_LAYER}",
    ),
    "label_alpha": ("float", f"C_T, the penalty on β_T. {_PER_LAYER}"),
    "encoder_bias": ("bool", "Give the units of S a bias, and β_T an intercept, both unpenalised."),
    "max_iter": (
        "int",
        "The budget for a layer: steps of FISTA, epochs, or rounds of an MO-ELMAE. A round is one\n"
        "solve for β_T and ten L-BFGS steps, and an MLMO-ELM takes one budget or one per layer.",
    ),
    "tol": (
        "float",
        "Stop when a step of FISTA moves β, or six epochs or four rounds lower the watched loss,\n"
        "by less than this share of it. Without `max_iter`, it is the share by which conjugate\n"
        "gradients may miss the objective's minimum.",
    ),
    "max_time": (
        "float or None",
        "Seconds after which training ends with the round in hand. The readout is then solved\n"
        "on the best layers so far, which takes one more pass.",
    ),
    "callback": (
        "callable or None",
        "After each round it gets a record of the `stage`, `round`, `step`, `loss`,\n"
        "`validation_loss` and `seconds`. If it returns True, training ends as at `max_time`.\n"
        "Any other value is ignored. A fitted model is saved and pickled without it.",
    ),
    "early_stopping": (
        "bool",
        "Watch the loss on held-out rows, and keep the best round. Otherwise watch the objective.",
    ),
    "validation_fraction": (
        "float",
        "The share of the rows in each cross-validation fold, when `fit` has no `X_val`. On long\n"
        "data it is that share of a sample. The readout learns from the held-out rows in the end.",
    ),
    "warm_start": (
        "bool",
        "Continue from the fitted model, if there is one. With the default sizes it keeps its\n"
        "layers, and gains the corrections that the rows support. Given sizes go on by L-BFGS.",
    ),
    "checkpoint": (
        "path, URL or None",
        "A folder in which `fit` saves its progress. The same call then resumes where it stopped,\n"
        "and ends in the same model. Other data or settings are refused.",
    ),
    "dtype": (
        '{"float32", "float64"} or None',
        "The precision to compute in. None is float64 for float64 input, and else float32.\n"
        "With None, minibatches and the readout of a long data frame multiply in float32.\n"
        "A readout that float32 cannot resolve is redone in float64.",
    ),
    "random_state": ("int, RandomState or None", "Seeds the random weights."),
    "verbose": (
        'bool or "auto"',
        'Whether to show progress. "auto" does so for long work in a terminal or a notebook.',
    ),
    "classes_": ("ndarray of shape (n_classes,)", "The labels, sorted."),
    "output_weights_": (
        "ndarray of shape (n_outputs, n_units)",
        "The readout's weights; of shape (n_units,) for a regressor fitted on a flat y.",
    ),
    "intercept_": (
        "ndarray of shape (n_outputs,) or float",
        "The readout's intercept. With n_hidden=0, it is that of `coef_`.",
    ),
    "coef_": (
        "ndarray, pandas.Series or pandas.DataFrame",
        "With n_hidden=0: the score's slope in each column's own units, as in scikit-learn.\n"
        'For a data frame, a series with a term such as "region=north" for each category.',
    ),
    "validation_losses_": (
        "dict of float",
        'The out-of-fold loss of the "model", of a "linear" model and of a "constant": the log\n'
        "loss, the model's deviance or pinball loss, or else the mean squared error. A fit with\n"
        "a fixed alpha or a stream has no linear model, and one without folds has no losses.",
    ),
    "interactions_": ("list of tuples", "The columns of each interaction effect in the model."),
    "alpha_": ("float", "The ridge penalty that was used."),
    "alpha_curve_": (
        "dict of ndarray",
        'If alpha was chosen: the values tried, "alpha", and their "error".',
    ),
    "n_hidden_": ("int", "The number of units in the last hidden layer."),
    "width_curve_": (
        "dict of ndarray",
        'If the width was chosen: the widths tried, "n_hidden", and their "error".',
    ),
    "solver_": ("str", "The solver that was used."),
    "components_": (
        "ndarray of shape (n_units, n_inputs); in a stack, a list",
        "β, for the layer's input as it is after scaling. Filters have the shape\n"
        "(n_filters, height, width, channels).",
    ),
    "gain_": ("float; in a stack, a list", "The factor on Xβᵀ. It is 1 without `standardize`."),
    "encoder_alpha_": ("float; in a stack, a list", "The penalty on β that was used."),
    "start_": ("str", "The start that was used."),
    "n_iter_": (
        "int",
        "The steps or rounds of the last `fit`; in a stack, the most for a layer. For MLMO-ELM,\n"
        "the rounds of L-BFGS or, if that did not run, of the longest run of minibatches.",
    ),
    "history_": (
        "dict of lists; in a stack, one dict per layer",
        'After each round: the weighted terms "reconstruction", "distance", "label" and\n'
        '"penalty", their sum "objective", and the held-out loss "validation". A minibatch\n'
        'start adds "minibatch_loss" and "minibatch_validation". The other lists are empty\n'
        "if L-BFGS did not follow it. After each epoch:\n"
        '"loss", "validation", "learning_rate", and each hidden layer\'s "alignment" in degrees.',
    ),
    "aperture_": ("float", "The aperture that was used."),
    "apertures_": ("list of float", "Those of the positive and of the negative evidence."),
    "conceptor_": ("Conceptor", "The filter."),
    "conceptors_": ("sequence", "The conceptor of each class or pattern."),
    "n_features_in_": ("int", "The number of values in one row of X."),
    "feature_names_in_": ("ndarray of str", "The column names, if X was a data frame."),
}


def _entry(name: str, default: str = "") -> str:
    kind, text = _ENTRIES[name]
    return f"{name} : {kind}{default}\n{indent(text, '    ')}"


def documented(cls: Documented) -> Documented:
    """Put Parameters and Attributes sections, from the class itself, before its Examples."""
    signature = inspect.signature(cls).parameters
    parameters = [
        _entry(name, f", default={signature[name].default!r}".replace("'", '"'))
        for name in sorted(signature, key=list(_ENTRIES).index)
    ]
    declared = {
        name for base in cls.__mro__ for name in (*inspect.get_annotations(base), *vars(base))
    }
    attributes = [_entry(name) for name in _ENTRIES if name.endswith("_") and name in declared]
    summary, heading, examples = inspect.cleandoc(cls.__doc__ or "").partition("Examples\n")
    sections = ["Parameters\n----------", *parameters, "\nAttributes\n----------", *attributes]
    cls.__doc__ = "\n".join([summary.rstrip() + "\n", *sections, "\n" + heading + examples])
    return cls
