"""Keeping the passwords and signatures of URLs out of messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


def without_secrets(text: str) -> str:
    """Hide the user and password of each URL in a text, and any query, which may be a signature."""
    return re.sub(r"(://[^\s?]*\?)\S*=[^\s'\"]*", r"\1…", re.sub(r"(?<=://)[^\s/]*@", "…@", text))


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Take the secrets out of any error and its causes. Other libraries' errors repeat URLs too."""
    try:
        yield
    except Exception as error:
        _hide(error)
        if (text := without_secrets(str(error))) != str(error):
            raise OSError(f"{type(error).__name__}: {text}") from None
        raise


def _hide(error: BaseException) -> None:
    error.args = tuple(without_secrets(a) if isinstance(a, str) else a for a in error.args)
    if isinstance(error, OSError) and isinstance(error.filename, str):
        error.filename = without_secrets(error.filename)
    for name in ("__cause__", "__context__"):
        if (cause := getattr(error, name)) is not None:
            _hide(cause)
            if without_secrets(str(cause)) != str(cause):  # it keeps its URL somewhere else
                setattr(error, name, None)
