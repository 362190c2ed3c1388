"""Plots of fitted models, in the manner of scikit-learn's displays. They need matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from math import ceil, isqrt
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.calibration import CalibrationDisplay
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.utils.validation import check_is_fitted

from delm.compat import needing
from delm.estimators.base import Estimator
from delm.estimators.predictors import Predictor
from delm.evaluation.diagnostics import Diagnostics
from delm.evaluation.metrics import ClassificationTotals
from delm.evaluation.scores import Confusions
from delm.input_types import ColumnName, Data
from delm.layers import Convolution
from delm.maths.images import Layout

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

__all__ = [
    "alpha_curve",
    "column_effect",
    "confusion_matrix",
    "explanation",
    "feature_importance",
    "lift_curve",
    "precision_recall_curve",
    "predicted_against_actual",
    "reconstructions",
    "reliability_curve",
    "roc_curve",
    "training_curves",
    "weights",
    "width_curve",
]

_MOST_CLASSES_SHOWN, _MOST_CLASSES_COUNTED = 60, 12
_N_BINS = 10


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    with needing("matplotlib", "Plotting"):
        import matplotlib.pyplot as plt
    return plt.subplots(layout="constrained")[1]


def _attribute(model: Estimator, name: str, remedy: str) -> Any:
    """Return a fitted attribute, or raise an error that ends with `remedy`."""
    check_is_fitted(model)
    if not hasattr(model, name):
        raise ValueError(f"This {type(model).__name__} has no {name}. {remedy}")
    return getattr(model, name)


def training_curves(model: Estimator, *, layer: int = -1, ax: "Axes | None" = None) -> "Axes":
    """Plot the terms of the training loss by round, and the validation loss on a second axis.

    The rounds of minibatch training come first, one member of the ensemble after another.

    Parameters
    ----------
    model : a fitted `MOELMAutoencoder`, MLMO-ELM or feedback-alignment network
    layer : int, default=-1
        The hidden layer of an MLMO-ELM whose history is shown.
    ax : matplotlib axes, optional
    """
    history = _attribute(model, "history_", "Only models that train in rounds or epochs do.")
    history = history[layer] if isinstance(history, list) else history
    ax = _axes(ax)
    held_out = [*history.get("minibatch_validation", ()), *history["validation"]]
    rounds, n_early = np.arange(1, len(held_out) + 1), len(held_out) - len(history["validation"])
    if n_early:
        losses = history["minibatch_loss"]
        ax.semilogy(rounds[:n_early], losses, marker=".", label="minibatches, mean loss")
    for name in ("objective", "loss", "label", "reconstruction", "distance", "penalty"):
        if any(history.get(name, ())):
            ax.semilogy(rounds[n_early:], history[name], marker=".", label=name)
    ax.set(xlabel="Epoch" if "loss" in history else "Round", ylabel="Training")
    ax.locator_params(axis="x", integer=True)
    lines = list(ax.lines)
    if np.isfinite(held_out).any():
        twin = ax.twinx()
        lines += twin.plot(rounds, held_out, "k--", label="held out (right)")
        twin.set_ylabel("Held-out loss")
    ax.legend(handles=lines)
    return ax


def alpha_curve(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the estimated error of each ridge penalty that was tried, and mark the chosen one.

    Parameters
    ----------
    model : an estimator fitted with `alpha="auto"` or a list
    ax : matplotlib axes, optional
    """
    curve = _attribute(model, "alpha_curve_", "Fit it with alpha='auto', or a list.")
    return _curve(_axes(ax), curve["alpha"], curve["error"], model.alpha_, "alpha")


def width_curve(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the estimated error of each number of units that was tried, and mark the chosen one.

    Parameters
    ----------
    model : an ELM fitted with `n_hidden="auto"`, or an H-ELM whose last size is "auto"
    ax : matplotlib axes, optional
    """
    curve = _attribute(model, "width_curve_", "Fit it with n_hidden='auto'.")
    return _curve(_axes(ax), curve["n_hidden"], curve["error"], model.n_hidden_, "Hidden units")


def _curve(ax: "Axes", values: np.ndarray, errors: np.ndarray, chosen: float, name: str) -> "Axes":
    ax.semilogx(values, errors, marker=".")
    ax.axvline(chosen, color="k", linestyle=":", label=f"chosen: {chosen:.4g}")
    ax.set(xlabel=name, ylabel="Estimated error")
    ax.legend()
    return ax


def weights(
    model: Estimator,
    *,
    n_units: int = 64,
    image_shape: tuple[int, ...] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Show the first layer's filters, or the weights of its units, as a grid of images.

    Parameters
    ----------
    model : a fitted estimator
    n_units : int, default=64
        The number of filters or units to show.
    image_shape : tuple, optional
        The shape of one image, if the model was fitted on flat rows without `image_shape`.
    ax : matplotlib axes, optional
    """
    first = model._network.layers()[0]
    if isinstance(first, Convolution):
        images = np.moveaxis(first.filters, -1, 0)
    else:
        units = model._network.hidden[0][-1].arrays()["weights"].T
        images = _layout(model, image_shape).images(units)
    images = images[:n_units]
    extremes = np.abs(images).max(axis=(1, 2, 3), keepdims=True)
    images = 0.5 + 0.5 * images / np.where(extremes > 0, extremes, 1)
    return _grid(_axes(ax), images, isqrt(len(images) - 1) + 1, "RdBu_r")


def reconstructions(
    model: Estimator,
    X: Any,
    *,
    n_rows: int = 10,
    image_shape: tuple[int, ...] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Show the first images of X above an auto-encoder's reconstructions of them.

    Parameters
    ----------
    model : a fitted estimator that has `inverse_transform`
    X : array of images
    n_rows : int, default=10
        The number of images to show.
    image_shape : tuple, optional
        The shape of one image, if the model was fitted on flat rows without `image_shape`.
    ax : matplotlib axes, optional
    """
    rebuild = _attribute(model, "inverse_transform", "Use an ELM auto-encoder.")
    X = np.asarray(X[:n_rows])
    rebuilt = rebuild(np.asarray(model.transform(X)))
    shown = X.reshape(len(X), -1).astype(float)
    for layer in model._network.preprocessing:  # `inverse_transform` does not undo these
        shown = layer(shown)
    images = _layout(model, image_shape).images(np.vstack([shown, rebuilt]))
    return _grid(
        _axes(ax), ((images - shown.min()) / (np.ptp(shown) or 1)).clip(0, 1), len(X), "gray_r"
    )


def _layout(model: Estimator, image_shape: tuple[int, ...] | None) -> Layout:
    return Layout.of(
        model._network.input_spec.shape, image_shape or model.image_shape, model.channels
    )


def _grid(ax: "Axes", images: np.ndarray, n_columns: int, colours: str) -> "Axes":
    """Show images with values from 0 to 1 in a grid. Channels other than RGB go side by side."""
    if images.shape[3] != 3:
        images = np.concatenate(np.split(images, images.shape[3], axis=3), axis=2)
    n_rows = ceil(len(images) / n_columns)
    padding = [(0, n_rows * n_columns - len(images)), (0, 1), (0, 1), (0, 0)]
    cells = np.pad(images, padding, constant_values=np.nan if images.shape[3] == 1 else 1)
    _, height, width, channels = cells.shape
    sheet = cells.reshape(n_rows, n_columns, height, width, channels).swapaxes(1, 2)
    sheet = sheet.reshape(n_rows * height, n_columns * width, channels)[:-1, :-1]
    ax.imshow(sheet, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax


def confusion_matrix(model: Any, X: Data, y: Data, *, ax: "Axes | None" = None) -> "Axes":
    """Plot a classifier's confusion matrix, counted in one streaming pass.

    With more than 60 classes, it shows the 60 that are involved in the most errors.

    Parameters
    ----------
    model : a fitted classifier
    X, y : arrays, or a data frame and column names
    ax : matplotlib axes, optional
    """
    _attribute(model, "classes_", "A confusion matrix is for classifiers.")
    if model._scorer.task == "multilabel":
        raise ValueError("A confusion matrix needs one label a row, and this y has several.")
    counts = model._scorer.reduce(model._labelled(X, y), Confusions(model.classes_))
    ax = _axes(ax)
    errors = np.zeros(len(model.classes_))
    for (actual, predicted), count in counts.items():
        errors[[actual, predicted]] += count * (actual != predicted)
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES_SHOWN]).tolist()
    matrix = np.array([[counts[actual, predicted] for predicted in shown] for actual in shown])
    labels = list(map(_label_text, model.classes_[shown]))
    ConfusionMatrixDisplay(matrix, display_labels=labels).plot(
        ax=ax,
        cmap="Blues",
        im_kw={"norm": "symlog"},  # or the errors would be too pale to see
        include_values=len(shown) <= _MOST_CLASSES_COUNTED,
        values_format="d",
        xticks_rotation="vertical" if max(map(len, labels)) > 3 else "horizontal",
    )
    return ax


def predicted_against_actual(
    model: Predictor,
    X: Data,
    y: Data,
    *,
    target: int = 0,
    n_rows: int = 2000,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a regressor's predictions against the targets, for a sample drawn in one pass.

    Parameters
    ----------
    model : a fitted regressor
    X, y : arrays, or a data frame and column names
    target : int, default=0
        The column of y to show.
    n_rows : int, default=2000
        The size of the sample.
    ax : matplotlib axes, optional
    """
    _attribute(model, "predict_interval", "This plot is for regressors.")
    sample = model._scorer.sample(model._labelled(X, y), n_rows)
    ax = _axes(ax)
    ax.scatter(sample.y[:, target], sample.X[:, target], s=8, alpha=0.4, linewidths=0)
    first = sample.y[0, target]
    ax.axline((first, first), slope=1, color="k", linestyle=":")
    ax.set(xlabel="Actual", ylabel="Predicted")
    return ax


def roc_curve(model: Predictor, X: Data, y: Data, *, ax: "Axes | None" = None) -> "Axes":
    """Plot a classifier's ROC curves, computed in one streaming pass.

    With two classes, it shows the second. With more, it shows up to 12 of the commonest, each
    against the rest.

    Parameters
    ----------
    model : a fitted classifier
    X, y : arrays, or a data frame and column names
    ax : matplotlib axes, optional
    """
    return _roc(_classification_totals(model, X, y), _axes(ax))


def precision_recall_curve(
    model: Predictor, X: Data, y: Data, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot a classifier's precision against its recall, for the same classes as `roc_curve`.

    Parameters
    ----------
    model : a fitted classifier
    X, y : arrays, or a data frame and column names
    ax : matplotlib axes, optional
    """
    return _precision_recall(_classification_totals(model, X, y), _axes(ax))


def _classification_totals(model: Predictor, X: Data, y: Data) -> Any:
    """Evaluate a classifier in one pass, and return its `ClassificationTotals`."""
    _attribute(model, "classes_", "Such curves are for classifiers.")
    return model._calibrated_scorer.evaluate(model._labelled(X, y), True)


def _curves(totals: ClassificationTotals) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """Return the label and the cumulative true and false positives of each class to plot."""
    shown = [1] if totals.is_binary else np.argsort(-totals.counts[0])[:_MOST_CLASSES_COUNTED]
    curves = [(_label_text(totals.classes[i]), *totals.curve(i)) for i in sorted(shown)]
    return [(label, tps, fps) for label, tps, fps in curves if tps[-1] and fps[-1]]


def _roc(totals: ClassificationTotals, ax: "Axes") -> "Axes":
    for label, tps, fps in _curves(totals):
        ax.plot(np.r_[0, fps / fps[-1]], np.r_[0, tps / tps[-1]], label=f" {label}")
    ax.plot([0, 1], [0, 1], "k:", label="chance")
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    ax.legend()
    return ax


def _precision_recall(totals: ClassificationTotals, ax: "Axes") -> "Axes":
    curves = _curves(totals)
    for label, tps, fps in curves:
        ax.step(tps / tps[-1], tps / (tps + fps), label=f" {label}")
    ax.set(xlabel="Recall", ylabel="Precision", ylim=(0, 1.02))
    if curves:
        ax.legend()
    return ax


def reliability_curve(model: Predictor, X: Data, y: Data, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the mean target against the mean prediction, in ten bins of the prediction.

    Parameters
    ----------
    model : a fitted model of one target or two classes
    X, y : arrays, or a data frame and column names
        A sample of up to 100,000 rows is used.
    ax : matplotlib axes, optional
    """
    return _reliability(_diagnostics(model, X, y), _axes(ax))


def lift_curve(model: Predictor, X: Data, y: Data, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the mean target in each decile of the prediction, as a multiple of the overall mean.

    Parameters
    ----------
    model : a fitted model of one target or two classes
    X, y : arrays, or a data frame and column names
    ax : matplotlib axes, optional
    """
    return _lift(_diagnostics(model, X, y), _axes(ax))


def column_effect(
    model: Predictor, X: Data, y: Data, column: ColumnName, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot a column's partial dependence, with the mean target and prediction in each of its bins.

    Parameters
    ----------
    model : a fitted model of one target or two classes
    X, y : arrays, or a data frame and column names
    column : name or int
        For a categorical column, the ten commonest categories are shown.
    ax : matplotlib axes, optional
    """
    return _effect(_diagnostics(model, X, y), column, _axes(ax))


def _diagnostics(model: Predictor, X: Data, y: Data) -> Diagnostics:
    return Diagnostics.of(model._calibrated_scorer, model._labelled(X, y))


def _reliability(sample: Diagnostics, ax: "Axes") -> "Axes":
    bins = sample.by_prediction(_N_BINS)
    display = CalibrationDisplay(bins.observed, bins.predicted, sample.predicted)
    display.plot(ax=ax, name="model", ref_line=False)
    first = bins.predicted[0]
    ax.axline((first, first), slope=1, color="k", linestyle=":", label="calibrated")
    ax.set(xlabel="Predicted", ylabel="Observed", title=_label_text(sample.axis_label))
    ax.legend()
    return ax


def _lift(sample: Diagnostics, ax: "Axes") -> "Axes":
    bins = sample.by_prediction(_N_BINS)
    overall = bins.shares @ bins.observed or 1
    ax.bar(bins.labels, bins.observed / overall, tick_label=bins.labels, label="observed")
    ax.plot(bins.labels, bins.predicted / overall, "o-", color="tab:orange", label="predicted")
    ax.axhline(1, color="k", linestyle=":")
    ax.set(xlabel="Bin, from the lowest predictions", ylabel="Multiple of the overall mean")
    ax.legend()
    return ax


def _effect(sample: Diagnostics, column: ColumnName, ax: "Axes") -> "Axes":
    bins, effects = sample.by_column(column, _N_BINS)
    places, is_number = np.arange(len(effects)), isinstance(bins.labels[0], float)
    ax.bar(places, bins.observed, color="lightgrey", label="observed")
    ax.plot(places, bins.predicted, "o", label="predicted")
    ax.plot(places, effects, "s-" if is_number else "s", label="effect of this column alone")
    labels = [f"{each:.5g}" if is_number else _label_text(each) for each in bins.labels]
    ax.set_xticks(places, labels, rotation=45, ha="right")
    ax.margins(y=0.3)  # room for the legend
    ax.set(xlabel=_label_text(column, 60), ylabel=_label_text(sample.axis_label))
    ax.legend()
    return ax


def feature_importance(
    model: Predictor, X: Data, y: Data, *, n_columns: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """Plot permutation importance: the rise in the loss when each column is shuffled.

    Parameters
    ----------
    model : a fitted classifier or regressor
    X, y : arrays, or a data frame and column names
    n_columns : int, default=20
        The number of columns to show, from the most important.
    ax : matplotlib axes, optional
    """
    return _importance(model.feature_importance(X, y), n_columns, _axes(ax))


def _importance(rises: "pd.Series", n_columns: int, ax: "Axes") -> "Axes":
    rises = rises.nlargest(n_columns)[::-1]
    ax.barh(range(len(rises)), rises, tick_label=list(map(_label_text, rises.index)))
    ax.set_xlabel("Rise in loss when shuffled")
    return ax


def explanation(
    model: Predictor, row: Data, *, n_columns: int = 15, ax: "Axes | None" = None
) -> "Axes":
    """Plot the largest contributions to one row's score, as given by `model.explain`.

    Parameters
    ----------
    model : a fitted classifier or regressor
    row : array or data frame of shape (1, n_columns)
    n_columns : int, default=15
        The number of columns to show.
    ax : matplotlib axes, optional
    """
    table = model.explain(row)
    if len(table) != 1:
        raise ValueError("explanation draws one row. Pass X[i : i + 1].")
    values = np.asarray(table)[0]
    shown = np.argsort(np.abs(values[:-1]))[-n_columns:]
    ax = _axes(ax)
    colours = np.where(values[shown] > 0, "tab:red", "tab:blue")
    ax.barh(
        range(len(shown)),
        values[shown],
        color=colours,
        tick_label=list(map(_label_text, table.columns[shown])),
    )
    ax.set_xlabel(f"Contribution, from a baseline of {values[-1]:.4g} to {values.sum():.4g}")
    return ax


def _label_text(name: object, length: int = 40) -> str:
    """Shorten a name, and escape any "$", which matplotlib would read as a formula."""
    return str(name)[:length].replace("$", r"\$")
