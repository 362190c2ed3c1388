"""Reading the driver's files from a worker that has another disk, through the scheduler."""

import os
import pickle
import re
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import distributed

from delm.data.temporary_names import this_process
from delm.settings import is_on_worker

_SCRATCH = re.compile(r"(?P<folder>.*/(?P<owner>delm-[0-9a-f]{8}-\d+)-[0-9a-f]{8})/")
_PATIENCE_SECONDS = 300
_READERS = ThreadPoolExecutor(4, "delm-relay")
_SERVED = WeakKeyDictionary[distributed.Client, set[str]]()
_AWAITED: dict[str, Future[Any]] = {}


def _topic() -> str:
    return f"delm-{this_process()}"


def distant_owner(local_path: str) -> str | None:
    """Name the driver whose scratch folder holds the path, if this process lacks that folder."""
    match = _SCRATCH.match(local_path)
    is_distant = match and match["owner"] != _topic() and not os.path.isdir(match["folder"])
    return match["owner"] if match and is_distant else None


def on_driver(owner: str, read: Callable[..., Any], *arguments: Any) -> Any:
    """From a task, have the driver call `read`, and give the result."""
    worker, ticket = distributed.get_worker(), uuid.uuid4().hex
    _AWAITED[ticket] = Future()
    try:
        worker.log_event(owner, [worker.address, ticket, pickle.dumps(partial(read, *arguments))])
        result = _AWAITED[ticket].result(_PATIENCE_SECONDS)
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
    """Answer the workers' requests to this process, or to whoever has the files named `owner`."""
    topic, served = owner or _topic(), _SERVED.setdefault(client, set())
    if topic not in served:
        served.add(topic)
        client.subscribe_topic(topic, lambda event: _READERS.submit(_answer, client, *event[1]))


def offer(name: str) -> None:
    """From the driver, answer the requests for some files on the current cluster, if any."""
    if not is_on_worker():
        with suppress(ValueError):  # of no client
            serve(distributed.default_client(), name)


def _answer(client: distributed.Client, address: str, ticket: str, request: bytes) -> None:
    try:
        result = pickle.loads(request)()
    except Exception as error:
        result = error
    client.run(_deliver, ticket, result, workers=[address], on_error="ignore")


def _deliver(ticket: str, result: Any) -> None:
    _AWAITED[ticket].set_result(result)
