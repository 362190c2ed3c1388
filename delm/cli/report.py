"""The HTML report that `delm score --report` writes."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any

from delm.compat import needing
from delm.data.secrets import without_secrets
from delm.input_types import Json

if TYPE_CHECKING:  # so that --help need not load Dask
    from delm.data.batch import Batch
    from delm.estimators.predictors import Predictor

# The content security policy stops the page from running scripts or loading other resources.
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<style>body {font: 16px system-ui; max-width: 46rem; margin: 2rem auto; padding: 0 1rem}
img {max-width: 100%} td, th {padding: .2rem 1.5rem .2rem 0; text-align: left}</style>
"""  # noqa: E501
_MOST_LISTED, _MOST_SHUFFLED, _N_RANKED, _N_EFFECTS = 200, 1000, 20, 6
_DIRECTIONS = {
    1: "The prediction never falls as it rises",
    -1: "The prediction never rises as it rises",
}


def page(model: "Predictor", rows: "Batch", totals: Any, facts: Json, notes: list[str]) -> str:
    """Return the HTML report on a model. `totals` holds its metrics' sums over these rows."""
    title = escape(f"{type(model).__name__} on {facts['data']}")
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>", _table(list(facts.items()))]
    parts += [f"<p><strong>Warning:</strong> {escape(note)}</p>" for note in notes]
    parts += [f"<h2>{name}</h2>{_table(lines)}" for name, lines in _findings(model) if lines]
    parts += [_picture(heading, draw) for heading, draw in _pictures(model, rows, totals)]
    settings = list(model._settings()["parameters"].items())
    if hasattr(model, "classes_"):
        settings.append(("classes", ", ".join(map(str, model.classes_[:_MOST_LISTED]))))
    return "\n".join([*parts, "<h2>The model</h2>", _table(settings), "</html>"])


def _findings(model: "Predictor") -> Iterator[tuple[str, list[tuple[object, object]]]]:
    """Yield a heading and table rows for the validation losses, constraints and interactions."""
    losses = getattr(model, "validation_losses_", {})
    yield "Validation loss in training", list(losses.items())
    constraints = model._network.constraints
    yield "Constraints", [(name, _DIRECTIONS[sign]) for name, sign in constraints.items()]
    found = getattr(model, "interactions_", ())
    yield "Interactions", [(i, " × ".join(map(str, each))) for i, each in enumerate(found, 1)]


def _pictures(
    model: "Predictor", rows: "Batch", totals: Any
) -> Iterator[tuple[str, Callable[..., object]]]:
    """Yield a heading and a drawing function for each plot that suits this model."""
    from delm import plotting
    from delm.evaluation.diagnostics import Diagnostics

    X, y, scorer = rows.X, rows.y, model._calibrated_scorer
    if scorer.task == "regression":
        yield "Predicted against actual", partial(plotting.predicted_against_actual, model, X, y)
    else:
        if scorer.task == "classification":
            yield "Confusions", partial(plotting.confusion_matrix, model, X, y)
        yield "ROC", partial(plotting._roc, totals)
        yield "Precision and recall", partial(plotting._precision_recall, totals)
    input_spec = model._network.input_spec
    sample = Diagnostics.of(scorer, rows) if Diagnostics.suits(scorer) else None
    if sample:
        yield "Reliability", partial(plotting._reliability, sample)
        yield "Lift", partial(plotting._lift, sample)
    if (
        len(input_spec.shape) == 1
        and input_spec.has_columns
        and input_spec.shape[0] <= _MOST_SHUFFLED
    ):
        rises = model.feature_importance(X, y, rows.sample_weight)
        yield "Columns", partial(plotting._importance, rises, _N_RANKED)
        given = [getattr(model, name, None) for name in ("offset", "exposure")]
        main = rises[rises > 0].drop([*given, *input_spec.extractors], errors="ignore")
        if sample:
            for column in main.nlargest(_N_EFFECTS).index:
                yield f"Effect of {column}", partial(plotting._effect, sample, column)
    for name, heading, draw_model in [
        ("history_", "Training", plotting.training_curves),
        ("alpha_curve_", "Choosing alpha", plotting.alpha_curve),
        ("width_curve_", "Choosing the width", plotting.width_curve),
    ]:
        if hasattr(model, name):
            yield heading, partial(draw_model, model)


def _table(rows: Sequence[tuple[object, object]]) -> str:
    def text(value: object) -> str:
        return escape(without_secrets(f"{value:.6g}" if isinstance(value, float) else str(value)))

    cells = "".join(f"<tr><th>{text(name)}<td>{text(value)}" for name, value in rows)
    return f"<table>{cells}</table>"


def _picture(heading: str, draw: Callable[..., object]) -> str:
    with needing("matplotlib", "--report"):
        from matplotlib.figure import Figure
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    png = io.BytesIO()
    draw(ax=figure.subplots())
    figure.savefig(png, format="png", dpi=110)
    encoded = base64.b64encode(png.getvalue()).decode()
    heading = escape(heading)
    return f'<h2>{heading}</h2><img alt="{heading}" src="data:image/png;base64,{encoded}">'
