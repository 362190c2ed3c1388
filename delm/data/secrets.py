"""Keep the passwords and signatures in URLs out of error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


def without_secrets(text: str) -> str:
    """Hide the user, password and query string (which may be a signature) of each URL in `text`."""
    return re.sub(r"(://[^\s?]*\?)\S*=[^\s'\"]*", r"\1…", re.sub(r"(?<=://)[^\s/]*@", "…@", text))


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Remove URL credentials from any error raised in the block, and from that error's causes."""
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
            if without_secrets(str(cause)) != str(cause):  # the URL is not in its args
                setattr(error, name, None)
