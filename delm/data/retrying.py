"""Reading again after a connection is lost."""

import errno
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

T = TypeVar("T")

# By name, since neither library need be installed. Each is the base of several errors.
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
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


def is_transient(error: BaseException) -> bool:
    """Say whether the error, or its cause, is one that a moment's wait can cure."""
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
        or status in _PASSING_STATUSES
        or getattr(error, "errno", None) in _BUSY
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )


def _give_up(state: tenacity.RetryCallState) -> Any:
    error = state.outcome.exception() if state.outcome else None
    raise OutOfReach(f"{state.attempt_number} attempts failed, the last with: {error}") from error


class OutOfReach(OSError):
    """A store stayed out of reach through every attempt."""


_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(is_transient)
    & tenacity.retry_if_not_exception_type(OutOfReach),
    wait=tenacity.wait_exponential(0.1) + tenacity.wait_random(0, 0.1),
    stop=tenacity.stop_after_attempt(9) | tenacity.stop_after_delay(120),
    retry_error_callback=_give_up,
)


def retrying(read: Callable[..., T], *arguments: Any) -> T:
    """Call `read` until it keeps its connection, with pauses that add up to half a minute."""
    # Not on a copy. Each has a thread-local, and Python 3.11 deadlocks if it collects one while
    # Dask's profiler is listing the threads.
    return _RETRYING(read, *arguments)
