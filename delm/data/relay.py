"""Let workers that do not share the driver's disk read its files, through the scheduler."""

import os
import pickle
import re
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

import distributed

from delm.data.temporary_names import this_process
from delm.settings import is_on_worker

_SCRATCH = re.compile(r"(?P<folder>.*/(?P<owner>delm-[0-9a-f]{8}-\d+)-[0-9a-f]{8})/")
_TIMEOUT_SECONDS = 300
_READERS = ThreadPoolExecutor(4, "delm-relay")
_SERVED = WeakKeyDictionary[distributed.Client, set[str]]()
_AWAITED: dict[str, Future] = {}

T = TypeVar("T")


def _topic() -> str:
    return f"delm-{this_process()}"


def distant_owner(local_path: str) -> str | None:
    """Return the id of the driver whose scratch folder holds a path, if it is on another disk."""
    match = _SCRATCH.match(local_path)
    is_distant = match and match["owner"] != _topic() and not os.path.isdir(match["folder"])
    return match["owner"] if match and is_distant else None


def on_driver(owner: str, read: Callable[..., T], *arguments: object) -> T:
    """From a worker's task, run `read(*arguments)` on the driver `owner`, and return the result."""
    worker, ticket = distributed.get_worker(), uuid.uuid4().hex
    _AWAITED[ticket] = Future()
    try:
        worker.log_event(owner, [worker.address, ticket, pickle.dumps(partial(read, *arguments))])
        result = _AWAITED[ticket].result(_TIMEOUT_SECONDS)
    except TimeoutError:
        raise OSError(
            "A worker needs files that are on the driver's disk, and the driver did not send them. "
            "Keep scratch, and any pretrained network, where every worker reaches it."
        ) from None
    finally:
        del _AWAITED[ticket]
    if isinstance(result, Exception):
        raise result
    return result


def serve(client: distributed.Client, owner: str | None = None) -> None:
    """Make this process answer `on_driver` requests addressed to `owner` (by default, its id)."""
    topic, served = owner or _topic(), _SERVED.setdefault(client, set())
    if topic not in served:
        served.add(topic)
        client.subscribe_topic(topic, lambda event: _READERS.submit(_answer, client, *event[1]))


def offer(name: str) -> None:
    """On the driver, answer workers' requests for the files `name`, if a Dask client is active."""
    if not is_on_worker():
        with suppress(ValueError):  # raised if there is no client
            serve(distributed.default_client(), name)


def _answer(client: distributed.Client, address: str, ticket: str, request: bytes) -> None:
    try:
        result = pickle.loads(request)()
    except Exception as error:
        result = error
    client.run(_deliver, ticket, result, workers=[address], on_error="ignore")


def _deliver(ticket: str, result: object) -> None:
    _AWAITED[ticket].set_result(result)
