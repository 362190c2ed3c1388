"""The descriptions of the estimators' parameters and attributes, from which docstrings are built.

Each entry is in NumPy's format. An entry `Class.name` replaces the entry `name` for that class and
its subclasses. A docstring lists the names in the order of their plain entries.
"""

import inspect
import re
from typing import TypeVar

Documented = TypeVar("Documented", bound=type)

_DESCRIPTIONS = """
n_hidden : int
    The number of hidden units.
_ELM.n_hidden : int, "auto" or None
    The number of random hidden units. 0 gives a linear model. "auto" fits `max_hidden` units, and
    keeps the fewest whose validation error is within 0.5% of the best.

    None gives the readout the scaled inputs as well as random units: 1,000 columns in all, or from
    128 inputs 1,000 random units. On an extractor's features, such as `RocketFeatures`, 6,000 takes
    the place of 1,000. Beyond 4,096 inputs there are no random units. None also lets `fit` blend
    the network with a linear model and a constant, unless `alpha` or another setting of the readout
    is given. With a non-default `activation` or `weights`, the layer is just 1,000 random units.
_LRFELM.n_hidden : int or None
    The number of random sine units between the pooled features and the readout. None omits that
    layer.
ConceptorClassifier.n_hidden : int, "auto" or None
    The number of random tanh units that encode each row. None omits that layer. "auto" is 200, or
    None if there are `features`.
WithReservoir.n_hidden : int
    The number of units in the reservoir.
hidden_layer_sizes : int or sequence of int
    The number of units in each hidden layer.
_HELM.hidden_layer_sizes : sequence of int
    The number of units in each auto-encoder, and last in the random layer. The last may be "auto",
    which fits `max_hidden` units and keeps the fewest whose validation error is within 0.5% of the
    best.
_MLMOELM.hidden_layer_sizes : int, sequence of int or "auto"
    The number of units in each hidden layer. "auto" chooses the sizes by cross-validation, and
    averages several small networks. If the layers are trained one at a time, as with
    `start="random"`, "auto" is (100, 500).
max_hidden : int
    The largest number of units that a size of "auto" may choose.
n_filters : int or sequence of int
    The number of convolution filters. A sequence gives one stage (convolution, activation and
    pooling) for each entry.
LRFAutoencoder.n_filters : int
    The number of convolution filters.
filter_size : int or (height, width)
    The size of the filters. Pass one value, or one for each stage.
pool_size : int, (height, width) or "auto"
    The size of the pooling window. "auto" shrinks the last stage's feature maps to about 6×6, or
    8×8 for one channel, and halves those of earlier stages. Pass one value, or one for each stage.
padding : int, (height, width) or "auto"
    The zero padding before the convolution. "auto" is (filter_size − 1) // 2, so that odd filters
    keep the image's size. Pass one value, or one for each stage.
pooling : {"sqrt", "mean", "max"}
    The pooling function. "sqrt" is the square root of the sum of squares.
pool_stride : int, (height, width) or "auto"
    The step between pooling windows. "auto" is half the window. Pass one value, or one for each
    stage.
pool_padding : int or (height, width)
    The zero padding before the pooling. Pass one value, or one for each stage.
pool_power : float
    The power to which the pooled values are raised. A power below 1 compresses large values.
n_features : int
    The number of output features.
RandomFeatureMemory.n_features : int
    The number of random features, which is the length of each conceptor vector.
model : str or path
    The pretrained network: the path or URL of an .onnx file or of its folder, or the name of a
    model on the Hugging Face hub.
revision : str or None
    A branch, tag or commit on the Hugging Face hub. `fit` pins the commit that it finds.
output_name : str or None
    The name of the ONNX output to use. None takes "sentence_embedding" if the network has it, and
    otherwise the first output.
token_pooling : {"auto", "mean", "cls"}
    How to pool token embeddings into one vector: by their mean, or by taking the first token.
    "auto" follows the network's own configuration, and otherwise takes the mean.
activation : {"sigmoid", "tanh", "relu", "sine", "rbf", "identity"}
    The activation function g. In a random layer, "rbf" is exp(−γ‖x − c‖²) for a random centre c. In
    a trained layer, it is exp(−z²) of the pre-activation z.
_MultiObjective.activation : {"auto", "sigmoid", "tanh", "relu", "sine", "rbf", "identity"}
    The activation function g. "auto" is "relu" if the layers are trained together by minibatches
    (see `start`), and otherwise "sigmoid". "rbf" is exp(−z²).
weights : str
    How the hidden layer's random weights are drawn.

    - "auto" suits the data. On a table of under 128 columns, each ReLU unit reads one column, a few
      or all. With 128 to 5,000 columns, the weights are Gaussian but favour the directions of
      greatest variance. Otherwise it is "gaussian".
    - "gaussian" and "orthogonal" are the classic choices, and ignore the data.
    - "masked" limits each unit to a random rectangle of the image.
    - "differences" subtracts two training rows, of different classes if there are classes.
    - "masked-differences" does both.
_WithFilterBank.weights : str or array of shape (n_filters, height, width, channels)
    How the filters are made. An array gives the filters of the first stage.

    - "auto" is "patches" for the first stage on grey or RGB images. Otherwise it draws orthogonal
      filters, and damps the directions in which the image patches hardly vary.
    - "gaussian" and "orthogonal" draw random filters.
    - "patches" uses whitened patches of the training images.
    - "autoencoder" learns the filters as `LRFAutoencoder` does.
weight_scale : float or "auto"
    The standard deviation of the pre-activations, for standardised input. Larger values give more
    strongly non-linear features. "auto" chooses a value for the activation function.
_MultiObjective.weight_scale, _FeedbackAlignment.weight_scale : float or "auto"
    The scale of the initial random weights.
WithReservoir.weight_scale : float or "auto"
    The standard deviation of the input weights. "auto" is 0.5 / √n_channels.
_Memory.weight_scale : float
    The standard deviation of the input weights.
_Extracting.weight_scale, ConceptorFilter.weight_scale, ConceptorFilter.standardize : ignored
    Has no effect on this estimator.
_Extracting.checkpoint, TextFeatures.channels : ignored
    Has no effect on this estimator.
standardize : bool
    Whether to centre and scale the columns. Columns that are nearly always zero are not inflated.
    On a table, this also compresses long tails, adds missing-value indicators, splits dates into
    parts, and target-encodes columns of many categories.
_WithFilters.standardize : bool
    Whether to centre and scale each filter's response, using a sample of image patches.
WithReservoir.standardize, RocketFeatures.standardize : bool
    Whether to give each channel a mean of 0 and a variance of 1.
TextFeatures.standardize, PretrainedFeatures.standardize : ignored
    Set it on the model that takes these features.
features : estimator, dict or None
    A delm estimator, such as `RocketFeatures` or `LRFFeatures`, whose output is this model's input.
    The two are fitted and saved as one model. An estimator that is already fitted is not fitted
    again. A dict maps columns of a table to a `TextFeatures` or a `PretrainedFeatures` each.
_Extracting.features, _WithFilters.features, WithReservoir.features : None
    Not supported: this estimator reads the raw input.
image_shape : tuple or None
    The shape of one image, if X holds images as flat rows: (height, width), with any channels first
    or last.
channels : {"auto", "first", "last"}
    The position of an image's channel axis. "auto" takes the end whose length is at most 4, and
    raises an error if that is ambiguous.
RocketFeatures.channels : {"auto", "first", "last"}
    The position of a series' channel axis. "auto" means "last", but raises an error if that gives
    more channels than steps.
augment : dict or None
    Image augmentation, such as `{"copies": 3, "shift": 2, "rotation": 10, "flip": True}`. The model
    also trains on "copies" altered copies of each image: shifted by up to "shift" pixels, rotated
    by up to "rotation" degrees and, with "flip", mirrored half the time. The copies are made as
    they are needed, and never stored.
missing : {"auto", "raise", "impute"}
    How to treat missing values in X. "impute" uses a numeric column's mean, and treats a missing
    category as a category. "auto" imputes in data frames, and raises an error in arrays.
WithReservoir.missing : ignored
    NaN marks the steps after the end of a sequence.
normalize_rows : bool
    For images: whether first to give each row a mean of 0 and a variance of 1.
whiten : bool
    For images: whether to decorrelate the columns by ZCA whitening, after `normalize_rows`.
RocketFeatures.missing : ignored
    NaN may only pad the end of a series. Impute any other missing values first.
TextFeatures.missing, PretrainedFeatures.missing : ignored
    A missing text counts as an empty string.
_Extracting.image_shape, _Extracting.augment : ignored
    Set it on the model that takes these features.
_Extracting.normalize_rows, _Extracting.whiten : ignored
    Set it on the model that takes these features.
WithReservoir.normalize_rows, WithReservoir.whiten, WithReservoir.augment : unsupported
    Leave it at its default.
alpha : float, list of float or "auto"
    The ridge penalty of the readout (the linear output layer), as in scikit-learn's `Ridge`. 0
    gives the pseudoinverse. "auto" chooses it by the validation loss, and a list chooses among its
    values. Neither costs another pass over the data.
_Memory.alpha : float
    The ridge penalty of the output weights.
l1_ratio : float
    The share of the readout's penalty that is L1, which makes the readout sparse. The result is
    that of scikit-learn's `ElasticNet(alpha / n_rows, l1_ratio)`.
loss : str
    The loss that the readout minimises, as do any hidden layers that learn from y. The squared
    error is solved in one pass over the data, and the other losses take several.

    - "squared_error" suits any target.
    - "log_loss" is for classifiers, and gives a logistic regression on the hidden layer.
    - "huber" resists outliers: errors beyond twice the median error count linearly.
    - "poisson", "tweedie" and "gamma" predict counts or amounts through a log link.
    - "quantile" predicts the levels given by `quantile`.
    - "auto" is "log_loss" for a classifier that has an `offset` or is trained by minibatches,
      "quantile" if `quantile` is a list, and otherwise "squared_error".
_FeedbackAlignment.loss : str
    The loss of a ridge readout and of the network, with the choices of `ELMRegressor`. Under the
    default, a classifier's network minimises the cross-entropy, and only its ridge readout the
    squared error. Any loss but "squared_error" and "auto" needs `ridge_readout=True`.
power : float
    The Tweedie power for `loss="tweedie"`, from 1 (Poisson) to 2 (gamma).
quantile : float or list of float
    The quantile level for `loss="quantile"`. With an ascending list, `predict` returns a column for
    each level, and the columns never cross.
exposure : column name, int or None
    The column of X, such as years insured, over which the target is a total. Its logarithm is added
    to the raw score, and it is not used as a feature. `loss` must be "poisson", "tweedie" or
    "gamma".
offset : column name, int or None
    A column of X that is added to the raw score and is not used as a feature, like LightGBM's
    `init_score`. It holds another model's prediction: as a logarithm under a log link, and as the
    log odds of the second class for a binary classifier. New rows need it too.
monotonic_cst : dict, array of shape (n_columns,) or None
    Monotonic constraints on numeric columns: 1 for increasing, -1 for decreasing and 0 for none.
    For two classes, they apply to the probability of the second. They hold for every input. Only an
    MLMO-ELM, or an ELM with `n_hidden=0`, supports them.
interactions : "auto", 0 or list of tuples of columns
    Combinations of categorical, integer or date columns, such as `[("store", "item")]`. Each
    combination of their values gets its own term in the raw score. "auto" searches a table for
    them, if the layer sizes and the readout's settings are left at their defaults. A combination is
    kept only if it lowers the validation loss. 0 turns the search off.
class_weight : dict, "balanced" or None
    A factor for the sample weights of each class. "balanced" gives every class the same total
    weight. The probabilities are then those of the reweighted classes, until `calibrate`.
keep_moments : bool
    Whether `fit` keeps the moments: the sums HᵀH and HᵀT over the rows, from which the readout is
    solved. `partial_fit`, `merge` and `forget` need them after a `fit`. Their size grows with the
    square of the number of units, and the last hidden layer then computes in float64.
forgetting_factor : float
    The weight of each row relative to the next, in `fit` and across calls of `partial_fit`. At
    0.999, the model follows about the last 1,000 rows. `alpha` does not decay.
solver : {"auto", "direct", "dual", "cg"}
    How the readout is solved. "direct" solves one equation for each unit of the last hidden layer,
    and "dual" one for each row. "cg" uses conjugate gradients, which pays for many rows of few
    columns under a wide layer. "auto" picks the cheapest for the shape of the data.
feedback : {"plain", "direct", "sign", "backprop"}
    How errors reach the hidden layers. "plain" sends each layer's error to the layer below through
    a fixed random matrix. "direct" sends the output's error to every layer through such a matrix.
    "sign" uses the signs of the forward weights. "backprop" is the true gradient.
convolutions : sequence of (filters, size)
    Convolutional layers before the dense layers, such as `((32, 3), (64, 3))`. Each is followed by
    2×2 max pooling.
learning_rate : float
    Adam's initial learning rate, which halves after every two epochs without improvement.
_MLMOELM.learning_rate : float or "auto"
    The peak learning rate of minibatch training. "auto" is at most 0.025, and is lower for images
    and for the shortest and the longest runs.
RandomFeatureMemory.learning_rate : float
    The learning rate of the conceptors, for `adaptation="online"`.
n_members : int or "auto"
    The number of networks (members) that are averaged. Each is trained without one cross-validation
    fold. With `hidden_layer_sizes="auto"`, "auto" keeps a member for each fold from each of the one
    or two best configurations. With given sizes, or on images, it is 1.
dropout : float or "auto"
    The dropout probability of the first hidden layer, in minibatch training. "auto" is 0, since
    other regularisation does better on most tables.
batch_size : int
    The number of rows in a minibatch.
ridge_readout : bool
    Whether to replace the trained output layer by a ridge regression on the last hidden layer.
    `alpha`, `solver`, `l1_ratio` and `loss` apply only then. `keep_moments` implies it.
spectral_radius : float
    The largest absolute eigenvalue of the recurrent weights. A larger value gives the reservoir a
    longer memory.
bias_scale : float
    The standard deviation of the reservoir's biases.
density : float
    The share of the recurrent weights that are not zero.
RandomFeatureMemory.density : ignored
    The recurrent weights are always dense.
leak_rate : float
    The share of the state that is replaced at each step. 1 means no leaky integration.
_Memory.leak_rate : float
    Must be 1.
washout : int
    The number of steps at the start of each sequence whose states are discarded.
output : {"states", "last", "mean", "path"}
    What `transform` returns for a sequence: every state, the last state, or the mean state. "path"
    fits a cubic to the sequence, resamples it at `n_points` points, and concatenates the state and
    the input at each.
n_points : int
    The number of points for `output="path"`.
aperture : float or "auto"
    The a in C = R(R + I/a²)⁻¹. A larger aperture lets weaker directions of the data through. "auto"
    takes the aperture at which ‖C‖² grows fastest with log a.
_Memory.aperture : float
    The a in C = R(R + I/a²)⁻¹. A larger aperture lets weaker directions of the states through.
conceptor : Conceptor, array or None
    The conceptor to filter by. None computes it from the training rows.
evidence : {"positive", "negative", "combined", "refined"}
    How a class is scored. "positive" measures how well a row fits the class's conceptor, and
    "negative" how badly it fits the conceptor of all the other classes. "combined" averages the
    two, each rescaled to span 0 to 1 across the classes. "refined" is "combined" with the row
    counted as one more training row of each class.
adaptation : {"online", "fixed-point"}
    How each pattern's conceptor is found: by a gradient step at each time step, or by iterating the
    equation of its fixed point.
loading_alpha : float
    The ridge penalty of the weights that simulate the input during recall.
start : {"auto", "random", "minibatch"}
    How the layers are trained. "random" starts from random weights, and trains one layer at a time
    by L-BFGS, as the method was published. "minibatch" trains by minibatches, which is many times
    quicker. L-BFGS then follows only without early stopping, or if there is a reconstruction or
    distance term. "auto" is normally "minibatch" if the label term is the only term, and
    `early_stopping`, `standardize` and `encoder_bias` are all on.
reconstruction_weight : float, sequence of float or "auto"
    The weight w_r of the reconstruction term in the objective of `MOELMAutoencoder`. "auto" is 0
    with labels and 1 without. With several layers, pass one value or one for each.
distance_weight : float, sequence of float or "auto"
    The weight w_d of the distance term, which keeps the layer near a random projection. "auto" is 0
    with labels and 1 without. With several layers, pass one value or one for each.
label_weight : float or sequence of float
    The weight w_l of the label term. With several layers, pass one value or one for each.
encoder_alpha : float or "auto"
    The penalty C_X on an auto-encoder's weights β. "auto" sets it from the data. With several
    auto-encoders, pass one value or one for each.
_MultiObjective.encoder_alpha : float or sequence of float
    The L2 penalty C_X on a hidden layer's weights β_X. With several layers, pass one value or one
    for each.
LRFAutoencoder.encoder_alpha : float
    The ridge penalty C_X on the filters.
label_alpha : float or sequence of float
    The L2 penalty C_T on the weights β_T, which map a hidden layer to the targets during training.
    With several layers, pass one value or one for each.
encoder_bias : bool
    Whether the hidden units have biases, and β_T an intercept. Neither is penalised.
max_iter : int
    The maximum number of steps of FISTA, the L1 solver, for each auto-encoder.
_MultiObjective.max_iter : int or sequence of int
    The maximum number of rounds for each layer. A round of L-BFGS is one solve for β_T and ten
    steps on β_X. A minibatch run takes at most 100 × `max_iter` steps. With several layers, pass
    one value or one for each.
_FeedbackAlignment.max_iter : int
    The maximum number of epochs.
tol : float
    FISTA stops when a step changes the weights by less than this share of their size.
ClosedFormModel.tol : float
    The tolerance of conjugate gradients (see `solver`), as a share of the minimum objective.
_MultiObjective.tol : float
    L-BFGS stops when four rounds lower the monitored loss by less than this share of it.
_FeedbackAlignment.tol : float
    Training stops when six epochs lower the monitored loss by less than this share of it.
max_time : float or None
    A time limit for training, in seconds. The current round, or up to 250 minibatch steps, is
    finished first. `fit` then completes the model from the best layers so far, which can take one
    more pass over the data.
callback : callable or None
    Called after each round or epoch, with a record whose attributes are `stage`, `round`, `step`,
    `loss`, `validation_loss` and `seconds`. Returning True stops the training as `max_time` does,
    and any other value is ignored. A fitted model is saved and pickled without its callback.
early_stopping : bool
    Whether to monitor the loss on validation rows, and keep the best weights. If False, the
    training objective is monitored.
validation_fraction : float
    The share of the rows in each cross-validation fold, if `fit` is given no `X_val`. On long data,
    it is that share of a sample. A ridge readout is finally fitted on these rows too.
warm_start : bool
    Whether `fit` continues training the fitted layer by L-BFGS, if there is one.
_MLMOELM.warm_start : bool
    Whether `fit` continues from the fitted model, if there is one. With the default sizes, the
    hidden layers are kept, and the model gains terms for new categories and any corrections that
    lower the validation loss. But with at least 1.5 times as many rows as the layers were trained
    on, it is trained afresh. With given sizes, or a new class or loss, training continues by
    L-BFGS, and needs the old rows too.
checkpoint : path, URL or None
    A folder in which `fit` saves its progress. Repeating an interrupted call resumes it, and gives
    the same model. Different data or settings raise an error.
dtype : {"float32", "float64"} or None
    The precision to compute in. None means float64 for float64 input and otherwise float32, except
    that minibatch training and the readout of a long data frame multiply in float32. A readout that
    is too ill-conditioned for float32 is solved again in float64.
_Extracting.dtype : {"float32", "float64"} or None
    The dtype of the output. None means float32.
random_state : int, RandomState or None
    The seed of the random weights, and of the other random choices of `fit`.
verbose : bool or "auto"
    Whether to show progress bars. "auto" shows them for long work in a terminal or a notebook.
classes_ : ndarray of shape (n_classes,)
    The class labels, sorted.
output_weights_ : ndarray of shape (n_outputs, n_units)
    The readout's weights. Two classes have one output. For a regressor that was fitted on a
    one-dimensional y, the shape is (n_units,).
_Memory.output_weights_ : ndarray of shape (n_hidden, n_channels)
    The weights from the reservoir's state to the output.
intercept_ : ndarray of shape (n_outputs,) or float
    The readout's intercept. For a linear model (`n_hidden=0`), the intercept for `coef_`.
ConceptorClassifier.output_weights_, ConceptorClassifier.intercept_ : unavailable
    This classifier has no linear readout.
coef_ : ndarray, pandas.Series or pandas.DataFrame
    Only with `n_hidden=0`: the linear coefficients, in the original units of the columns. For a
    data frame they are labelled, with a term such as "region=north" for each category. A
    classifier's are log odds only with `loss="log_loss"`.
validation_losses_ : dict of float
    The out-of-fold loss of the "model", and for comparison of a "linear" model and a "constant". It
    is the log loss for a classifier. For a regressor it is the model's deviance or pinball loss, or
    else the mean squared error. There is no "linear" entry with a fixed `alpha` or after
    `partial_fit`. A fit that holds no rows out reports no losses.
interactions_ : list of tuples
    The columns of each interaction that the model kept.
alpha_ : float
    The ridge penalty that the readout used.
alpha_curve_ : dict of ndarray
    Only if alpha was tuned: "alpha" has the values tried, and "error" their estimated errors.
n_hidden_ : int
    The number of units in the last hidden layer.
width_curve_ : dict of ndarray
    Only if the size was "auto": "n_hidden" has the sizes tried, and "error" their errors.
solver_ : str
    The solver that the readout used, or "minibatch" for an average of trained networks.
components_ : ndarray of shape (n_units, n_inputs), or a list with one for each auto-encoder
    The auto-encoder's weights β, which apply to the layer's input after scaling.
_WithFilters.components_ : ndarray of shape (n_filters, height, width, channels)
    The filters. If `n_filters` is a sequence, a list with an array for each stage.
gain_ : float, or a list with one for each auto-encoder
    The factor that multiplies Xβᵀ before the activation. It is 1 with `standardize=False`.
encoder_alpha_ : float, or a list with one for each auto-encoder
    The penalty on β that was used.
start_ : str
    The value of `start` that was used: "random" or "minibatch".
n_iter_ : int
    The number of FISTA steps. With several auto-encoders, the most that any of them took.
_MultiObjective.n_iter_ : int
    The most L-BFGS rounds that any layer took in the last `fit`. If L-BFGS did not run, the rounds
    of the longest minibatch run, which has 1 to 8 rounds however many steps it takes.
_FeedbackAlignment.n_iter_ : int
    The number of epochs that were run.
history_ : dict of lists, or for an MLMO-ELM a list with a dict for each layer
    The losses after each round. L-BFGS records the weighted terms "reconstruction", "distance",
    "label" and "penalty", their sum "objective", and the "validation" loss. These lists are empty
    if it did not run. Minibatch training adds "minibatch_loss" and "minibatch_validation".
_FeedbackAlignment.history_ : dict of lists
    For each epoch: the training "loss", the "validation" loss, the "learning_rate", and the
    "alignment", which is each hidden layer's angle to the true gradient in degrees.
aperture_ : float
    The aperture that was used. It is not set if `conceptor` was given.
apertures_ : list of float
    The apertures that were used for the positive and for the negative evidence.
conceptor_ : Conceptor
    The conceptor that multiplies each row.
conceptors_ : list of Conceptor
    The conceptor of each class or pattern.
RandomFeatureMemory.conceptors_ : ndarray of shape (n_patterns, n_features)
    The conceptor vector of each pattern.
n_features_in_ : int
    The number of values in one row of X.
feature_names_in_ : ndarray of str
    The column names, if X had any.
"""

_ENTRIES = {
    key: (kind, text.rstrip())
    for keys, kind, text in re.findall(r"^(\S.*) : (.*)\n((?: .*\n|\n)+)", _DESCRIPTIONS, re.M)
    for key in keys.split(", ")
}


def _entry(cls: type, name: str, default: str = "") -> str:
    """Return the docstring entry for a name, preferring that of the nearest base class."""
    keys = (f"{base.__name__}.{name}" for base in cls.__mro__)
    kind, text = _ENTRIES[next((key for key in keys if key in _ENTRIES), name)]
    return f"{name} : {kind}{default}\n{text}"


def documented(cls: Documented) -> Documented:
    """Insert Parameters and Attributes sections into a class's docstring, before its Examples."""
    signature = inspect.signature(cls).parameters
    parameters = [
        _entry(cls, name, f", default={signature[name].default!r}".replace("'", '"'))
        for name in sorted(signature, key=list(_ENTRIES).index)
    ]
    declared = {
        name for base in cls.__mro__ for name in (*inspect.get_annotations(base), *vars(base))
    }
    attributes = [_entry(cls, name) for name in _ENTRIES if name.endswith("_") and name in declared]
    summary, heading, examples = inspect.cleandoc(cls.__doc__ or "").partition("Examples\n")
    sections = ["Parameters\n----------", *parameters, "\nAttributes\n----------", *attributes]
    cls.__doc__ = "\n".join([summary.rstrip() + "\n", *sections, "\n" + heading + examples])
    return cls
