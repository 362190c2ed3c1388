"""Name temporary files after their process, so that a dead process's files can be removed."""

import hashlib
import os
import re
import shutil
import socket
import uuid
from contextlib import suppress
from functools import cache

import psutil


@cache
def _machine() -> str:
    """Return a hash of the host name and PID namespace, within which process ids are unique."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def this_process() -> str:
    return f"{_machine()}-{os.getpid()}"


def owned_name() -> str:
    return f"{this_process()}-{uuid.uuid4().hex[:8]}"


def is_orphan(name: str) -> bool:
    """Check whether `name` is the `owned_name` of a process on this machine that has ended."""
    match = re.fullmatch(rf"{_machine()}-(\d+)-[0-9a-f]{{8}}", name)
    return match is not None and not psutil.pid_exists(int(match[1]))


def clear_orphans(prefix: str) -> None:
    """Remove the local paths named `prefix` plus the `owned_name` of a process that has ended."""
    folder, start = os.path.split(prefix)
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(start) and is_orphan(entry.name.removeprefix(start)):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry.path, ignore_errors=True)
                else:
                    os.remove(entry.path)
