"""The page of `delm score --report`."""

import base64
import io
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

from delm.compat import needing
from delm.data.secrets import without_secrets

# Nothing on the page may run, or load from elsewhere.
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<style>body {font: 16px system-ui; max-width: 46rem; margin: 2rem auto; padding: 0 1rem}
img {max-width: 100%} td, th {padding: .2rem 1.5rem .2rem 0; text-align: left}</style>
"""  # noqa: E501
_MOST_LISTED, _MOST_SHUFFLED = 200, 1000


def page(model: Any, X: Any, y: Any, judged: Any, facts: dict[str, Any], notes: list[str]) -> str:
    from delm import plotting

    title = escape(f"{type(model).__name__} on {facts['data']}")
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>", _table(list(facts.items()))]
    parts += [f"<p><strong>Warning:</strong> {escape(note)}</p>" for note in notes]
    if not hasattr(model, "classes_"):
        draw = partial(plotting.predicted_against_actual, model, X, y)
        parts.append(_picture("Predicted against actual", draw))
    elif not model._network.target_shape:
        parts.append(_picture("Confusions", partial(plotting.confusion_matrix, model, X, y)))
    if hasattr(model, "classes_"):
        parts.append(_picture("ROC", partial(plotting._roc, judged)))
        parts.append(_picture("Precision and recall", partial(plotting._precision_recall, judged)))
    intake = model._network.intake
    if len(intake.shape) == 1 and intake.has_columns and intake.shape[0] <= _MOST_SHUFFLED:
        parts.append(_picture("Columns", partial(plotting.feature_importance, model, X, y)))
    for name, heading, draw_model in [
        ("history_", "Training", plotting.training_curves),
        ("alpha_curve_", "Choosing alpha", plotting.alpha_curve),
        ("width_curve_", "Choosing the width", plotting.width_curve),
    ]:
        if hasattr(model, name):
            parts.append(_picture(heading, partial(draw_model, model)))
    settings = list(model._settings()["parameters"].items())
    if hasattr(model, "classes_"):
        settings.append(("classes", ", ".join(map(str, model.classes_[:_MOST_LISTED]))))
    return "\n".join([*parts, "<h2>The model</h2>", _table(settings), "</html>"])


def _table(rows: list[tuple[str, Any]]) -> str:
    def text(value: Any) -> str:
        return escape(without_secrets(f"{value:.6g}" if isinstance(value, float) else str(value)))

    cells = "".join(f"<tr><th>{text(name)}<td>{text(value)}" for name, value in rows)
    return f"<table>{cells}</table>"


def _picture(heading: str, draw: Callable[..., Any]) -> str:
    with needing("matplotlib", "--report"):
        from matplotlib.figure import Figure
    figure = Figure(figsize=(7, 5), layout="constrained")
    png = io.BytesIO()
    draw(ax=figure.subplots())
    figure.savefig(png, format="png", dpi=110)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<h2>{heading}</h2><img alt="{heading}" src="data:image/png;base64,{encoded}">'
