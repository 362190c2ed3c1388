"""Serialise values as JSON plus separate arrays, for models and checkpoints, without pickle.

A value that JSON cannot hold becomes an object with one key, which names its type: "array" (stored
beside the JSON), "values" (an array of text or objects), "bytes", "float" (not finite), "tuple",
"dict", "pairs" (a dict with any keys), "layer", or "scalar" (such as a date or decimal).
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from delm.input_types import Json
from delm.layers import KINDS, Layer


def encode(value: object, name: str, put: Callable[[str, np.ndarray], None]) -> Any:
    """Convert `value` to JSON. Each numeric array is passed to `put`, under a unique name."""

    def each(values: Iterable[object]) -> list[object]:
        return [encode(item, f"{name}.{i}", put) for i, item in enumerate(values)]

    def by_name(values: Mapping[str, object]) -> Json:
        return {key: encode(item, f"{name}.{key}", put) for key, item in values.items()}

    match value:
        case np.datetime64() | np.timedelta64():
            return {"scalar": ["numpy", int(value.view(np.int64)), value.dtype.str]}
        case np.generic():
            return encode(value.item(), name, put)
        case float() if not np.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"bytes": value.hex()}
        case list() | range():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case dict() if all(isinstance(key, str) and key.isidentifier() for key in value):
            return {"dict": by_name(value)}
        case dict():
            return {"pairs": each(value.items())}
        case Layer():
            return {"layer": {"kind": value.kind, **by_name(value.stored())}}
        case np.ndarray() if value.dtype.kind in "OUS":
            return {"values": {"dtype": value.dtype.str, "items": each(value)}}
        case np.ndarray():
            put(name, value)
            return {"array": name}
    if (parts := _scalar_parts(value)) is not None:
        return {"scalar": each(parts)}
    raise TypeError(
        f"{name} holds a {type(value).__name__}, which cannot be saved without pickle. "
        "Use numbers, text or dates."
    )


def decode(value: Any, get: Callable[[str], np.ndarray]) -> Any:
    def by_name(values: dict) -> Json:
        return {key: decode(item, get) for key, item in values.items()}

    match value:
        case list():
            return [decode(item, get) for item in value]
        case {"float": text}:
            return float(text)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"tuple": items}:
            return tuple(decode(items, get))
        case {"dict": items}:
            return by_name(items)
        case {"pairs": items}:
            return dict(decode(items, get))
        case {"layer": {"kind": kind, **fields}}:
            return KINDS[kind].restored(by_name(fields))
        case {"values": {"dtype": dtype, "items": items}}:
            if np.dtype(dtype).itemsize * len(items) > 2**20 * (1 + len(str(items))):
                raise ValueError(f"{dtype} is far wider than its text")
            return np.array(decode(items, get), dtype)
        case {"scalar": [kind, *parts]}:
            return _scalar(kind, *decode(parts, get))
        case {"array": name}:
            return get(name)
        case dict():
            raise ValueError(f"unknown entry {list(value)}")
    return value


def _scalar_parts(value: object) -> list[object] | None:
    import pandas as pd

    match value:
        case datetime():
            zone = getattr(value.tzinfo, "key", None)
            return ["timestamp", pd.Timestamp(value).isoformat(), zone]
        case date() | time():
            return [type(value).__name__, value.isoformat()]
        case timedelta():
            return ["timedelta", pd.Timedelta(value).to_timedelta64()]
        case Decimal():
            return ["decimal", str(value)]
        case pd.Period():
            return ["period", value.ordinal, value.freqstr]
        case pd.Interval():
            return ["interval", value.left, value.right, value.closed]
    return None


def _scalar(kind: str, *parts: object) -> object:
    import pandas as pd

    makers: dict[str, Callable[..., object]] = {
        "numpy": lambda count, dtype: np.int64(count).view(dtype),
        "timestamp": lambda text, zone: pd.Timestamp(text, tz=zone),
        "date": date.fromisoformat,
        "time": time.fromisoformat,
        "timedelta": pd.Timedelta,
        "decimal": Decimal,
        "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
        "interval": pd.Interval,
    }
    return makers[kind](*parts)
