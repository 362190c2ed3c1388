"""Extreme Learning Machines for data too large for memory, on zarr and Dask.

The names here and in `delm.conceptors`, `delm.datasets` and `delm.plotting` are the public API.
Every other module is private.
"""

from typing import Any

import lazy_loader

__version__ = "0.5.0"

# Names are imported on first use, so that `delm --help` is instant and workers never load
# scikit-learn. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _unpickled(kind: Any) -> Any:
    """Make an empty estimator. Pickles name this function, so it must never move."""
    from delm.loading import estimator_class

    return object.__new__(estimator_class(kind) if isinstance(kind, str) else kind)
