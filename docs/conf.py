"""Settings of the manual's site, which `python3 run.py docs` builds from the whole repository."""

from importlib import import_module
from pathlib import Path

import delm

project, release = "delm", delm.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_click",
    "sphinx_external_toc",
]
include_patterns = ["*.md", "docs/**", "notebooks/*.ipynb", "cluster/*.md"]
exclude_patterns = ["docs/templates"]
external_toc_path = "docs/contents.yml"
suppress_warnings = ["etoc.toctree"]  # the API page has its own table of contents
myst_heading_anchors = 4
nb_execution_mode = "off"  # the notebooks are stored with their outputs, and the tests run them

default_role = "literal"
autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator"}
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # keeps the trailing underscore of a fitted attribute
templates_path = [str(Path(__file__).parent / "templates")]
toc_object_entries_show_parents = "hide"

html_theme = "pydata_sphinx_theme"
html_title = f"delm {release}"
html_show_copyright = html_show_sourcelink = False


def write_api_page() -> None:
    """List every public name, so that each gets a page from its docstring."""
    lines = ["Classes and functions", "=====================", ""]
    modules = ["delm", "delm.conceptors", "delm.datasets", "delm.plotting"]
    listed = {module.removeprefix("delm.") for module in modules}
    for module in modules:
        names = [name for name in import_module(module).__all__ if name not in listed]
        listed.update(names)
        lines += [module, "-" * len(module), "", ".. autosummary::", "   :toctree:"]
        lines += ["   :signatures: none", "", *(f"   ~{module}.{n}" for n in names), ""]
    page = Path(__file__).parent / "generated/api.rst"
    page.parent.mkdir(exist_ok=True)
    page.write_text("\n".join(lines), "utf-8")


def is_inherited_from_sklearn(app, what, name, member, skip, options) -> bool:
    """Leave out the methods that scikit-learn documents, whose links lead into its own manual."""
    return skip or (getattr(member, "__module__", None) or "").startswith("sklearn")


def setup(app) -> None:
    app.connect("autodoc-skip-member", is_inherited_from_sklearn)


write_api_page()  # before the table of contents is read
