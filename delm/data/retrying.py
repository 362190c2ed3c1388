"""Retry reads from remote stores after transient network errors."""

import errno
from collections.abc import Callable
from typing import NoReturn, TypeVar

import tenacity

T = TypeVar("T")

# Base classes of connection errors, by name, since botocore and aiohttp may not be installed.
_LOST_CONNECTIONS = {
    "builtins.ConnectionError",
    "builtins.TimeoutError",
    "botocore.exceptions.ConnectionError",
    "botocore.exceptions.HTTPClientError",
    "botocore.exceptions.IncompleteReadError",
    "aiohttp.client_exceptions.ClientConnectionError",
    "aiohttp.client_exceptions.ClientPayloadError",
}
_BAD_CERTIFICATES = {"botocore.exceptions.SSLError", "aiohttp.client_exceptions.ClientSSLError"}
# s3fs reports a request to slow down as EBUSY.
_BUSY = {errno.EBUSY, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}


def is_transient(error: BaseException) -> bool:
    """Check whether an error, or its cause, is a network failure that is worth retrying."""
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__}
    if kinds & _BAD_CERTIFICATES:
        return False
    status = None
    if "aiohttp.client_exceptions.ClientResponseError" in kinds:
        status = vars(error)["status"]
    elif "botocore.exceptions.ClientError" in kinds:
        status = vars(error)["response"].get("ResponseMetadata", {}).get("HTTPStatusCode")
    return (
        bool(kinds & _LOST_CONNECTIONS)
        or status in _TRANSIENT_STATUSES
        or getattr(error, "errno", None) in _BUSY
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    error = state.outcome.exception() if state.outcome else None
    raise OutOfReach(f"{state.attempt_number} attempts failed, the last with: {error}") from error


class OutOfReach(OSError):
    """Raised when every attempt to read from a store has failed with a network error."""


_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(is_transient)
    & tenacity.retry_if_not_exception_type(OutOfReach),
    wait=tenacity.wait_exponential(0.1) + tenacity.wait_random(0, 0.1),
    stop=tenacity.stop_after_attempt(9) | tenacity.stop_after_delay(120),
    retry_error_callback=_give_up,
)


def retrying(read: Callable[..., T], *arguments: object) -> T:
    """Call `read(*arguments)`, retrying transient errors with about 30 s of pauses in total."""
    # Do not copy _RETRYING per call: each copy has a thread-local, and Python 3.11 deadlocks if it
    # garbage-collects one while Dask's profiler is listing the threads.
    return _RETRYING(read, *arguments)
