"""Checkpoints: folders of atomically written .npz entries, from which long work can resume."""

import json
import os
import re
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from delm.data.zarr_arrays import is_local
from delm.engine.journal import Journal
from delm.engine.partitioning import Partitioning
from delm.engine.passes import Engine
from delm.input_types import Json
from delm.maths.devices import HOST
from delm.settings import current_settings
from delm.storage.encoding import decode, encode
from delm.storage.migrations import upgraded_manifest
from delm.storage.stores import Location, Path

FORMAT_VERSION = 3
_MANIFEST = "delm-checkpoint"
_DRAFT, _OLD = ".delm-draft", ".earlier-format"
# Periodic saves take at most this fraction of the run time, and are at least this far apart.
_SHARE_OF_TIME, _LEAST_SECONDS = 0.05, 1.0
_ORDER_HINT = (
    " The rows must be the same, in the same order: seed any random split, and write a merged lazy "
    "frame to Parquet first."
)


class Checkpoint(Journal):
    is_kept = True

    def __init__(self, path: Path) -> None:
        self._place = Location(path, current_settings().storage_options)
        self._files = self._place.filesystem
        self._offered: dict[str, object] = {}
        self._due = 0.0
        self.enter("start")

    def _path(self, name: str) -> str:
        return f"{self._place.path}/{name}.npz"

    def _names(self) -> list[str]:
        if not self._place.exists():
            return []
        return [path.rpartition("/")[2] for path in self._files.ls(self._place.path, detail=False)]

    def close(self) -> None:
        self.flush()
        self.is_kept = False

    def load(self, name: str) -> Any:
        if not self.is_kept:
            return None
        try:
            with self._files.open(self._path(name), "rb") as file, np.load(file) as arrays:
                return decode(json.loads(arrays["json"].tobytes()), arrays.__getitem__)
        except FileNotFoundError:
            return None
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{name}.npz in the checkpoint {self._place.url} is damaged ({error}). "
                "Delete the checkpoint to start again."
            ) from error

    def save(self, name: str, contents: object) -> None:
        if not self.is_kept:
            return
        started = time.monotonic()
        arrays: dict = {}
        text = json.dumps(encode(HOST.put(contents), "entry", arrays.__setitem__))
        arrays["json"] = np.frombuffer(text.encode(), np.uint8)
        draft = self._path(name) + _DRAFT
        try:
            with self._files.open(draft, "wb") as file:
                np.savez(file, **arrays)
                if is_local(self._files):
                    file.flush()
                    os.fsync(file.fileno())
            (os.replace if is_local(self._files) else self._files.mv)(draft, self._path(name))
        except BaseException:
            with suppress(OSError):
                self._files.rm_file(draft)
            raise
        self._offered.pop(name, None)
        if not name.startswith(("pass", _MANIFEST)):
            self._drop_passes(keep=self._scope if name != self._scope else None)
        ended = time.monotonic()
        self._due = ended + max(_LEAST_SECONDS, (ended - started) / _SHARE_OF_TIME)

    def offer(self, name: str, contents: object) -> None:
        self._offered[name] = contents
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        for name, contents in list(self._offered.items()):
            self.save(name, contents)

    def discard(self, name: str) -> None:
        self._offered.pop(name, None)
        with suppress(FileNotFoundError):
            if self.is_kept:
                self._files.rm_file(self._path(name))

    def enter(self, scope: str) -> None:
        self._scope, self._n_passes, self._n_parts = scope, 0, 0

    @contextmanager
    def part(self) -> Iterator[str]:
        self.flush()
        outer = self._scope, self._n_passes, self._n_parts + 1
        self.enter(f"{self._scope}.part-{self._n_parts}")
        try:
            yield f"pass.{self._scope}"
        finally:
            self._scope, self._n_passes, self._n_parts = outer

    def next_pass(self) -> str:
        self.flush()  # a saved pass is useless without the state that it started from
        self._n_passes += 1
        return f"pass.{self._scope}.{self._n_passes}"

    def _drop_passes(self, keep: str | None) -> None:
        for name in self._names():
            is_pass = name.startswith("pass.") and name.endswith((".npz", _DRAFT))
            if is_pass and not name.startswith(f"pass.{keep}."):
                self._files.rm_file(f"{self._place.path}/{name}")

    def manifest(self) -> Json | None:
        """Return the manifest, or None for a new checkpoint. Raise if the path has other files."""
        is_file = self._place.exists() and not self._files.isdir(self._place.path)
        manifest = None if is_file else self.load(_MANIFEST)
        if manifest is not None:
            if manifest["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"The checkpoint {self._place.url} needs a newer delm. Upgrade it."
                )
            return dict(manifest)
        if is_file or any(not name.endswith(_DRAFT) for name in self._names()):
            raise FileExistsError(
                f"{self._place.url} exists and is not a delm checkpoint. Choose a new folder."
            )
        return None

    def chosen(self) -> Json:
        """Return the choices, such as the seed, that the first run saved ({} if there was none)."""
        manifest = self.manifest()
        return upgraded_manifest(manifest, {})["chosen"] if manifest else {}

    def upgrade(self, identity: Json, is_encoded: bool, has_means: bool) -> None:
        """Migrate a fit's checkpoint from an earlier format, which used other validation rows.

        Finished layers are kept, unless they depend on an outdated table encoding or on target
        means. All other entries are renamed, and their work is done again.
        """
        old = self.manifest()
        if not old or old["format"] == FORMAT_VERSION:
            return
        new = upgraded_manifest(old, identity)
        then = new["identity"]
        differences = set(_differences(then, identity))
        is_as_long = then["data"].partition("×")[0] == identity["data"].partition("×")[0]
        if differences - {"columns", "data", "validation data"} or not is_as_long:
            return
        if differences and not (is_encoded and old["format"] == 1):
            return
        if differences:
            new["identity"] = identity
            warnings.warn(
                "The checkpoint was begun on an earlier encoding of this table, or on another "
                f"table, so the fit starts again. Its files are kept, with the suffix {_OLD}.",
                stacklevel=2,
            )
        finished = "" if differences or has_means else r"|features|(earlier-rows-)?layer-\d+"
        self._files.copy(self._path(_MANIFEST), self._path(_MANIFEST) + _OLD)
        for name in self._names():
            if name.endswith(".npz") and not re.fullmatch(_MANIFEST + finished, name[:-4]):
                path = f"{self._place.path}/{name}"
                self._files.mv(path, path + _OLD)
        self.save(_MANIFEST, new | {"format": FORMAT_VERSION})

    def bind(self, engine: Engine, identity: Json, **chosen: object) -> Json:
        """Attach this checkpoint to the engine, and return the values `chosen` by the first run.

        A resumed run must have the same `identity`, and reuses the first run's partitioning.
        """
        manifest = self.manifest()
        if manifest is None or _has_outdated_output(manifest, identity):
            if is_local(self._files):
                os.makedirs(self._place.path, exist_ok=True)
            manifest = {"format": FORMAT_VERSION, "identity": identity, "chosen": chosen}
            self.save(_MANIFEST, manifest | {"layout": engine.partitioning.stored()})
        else:
            self._require_same(upgraded_manifest(manifest, identity)["identity"], identity)
            engine.partitioning = Partitioning.restored(manifest["layout"])
        engine.journal = self
        return dict(manifest["chosen"])

    def _require_same(self, then: Json, now: Json) -> None:
        """Raise an error that names the first difference between two identities."""
        if differences := _differences(then, now):
            name = differences[0]
            hint = _ORDER_HINT if name == "data" else ""
            raise ValueError(
                f"The checkpoint {self._place.url} is of other work: its {name} was "
                f"{then[name]}, and is now {now.get(name)}. Restore that to resume; or choose "
                f"another folder, or delete this one, to start again.{hint}"
            )


def _differences(then: Json, now: Json) -> list[str]:
    """List the entries of a checkpoint's identity that have another value now."""
    return [name for name in then if now.get(name) != then[name]]


def _has_outdated_output(manifest: Json, identity: Json) -> bool:
    """Whether an earlier release began to write this model's output for these rows.

    The function that formats a prediction has another token in each format, so the chunks already
    written cannot be recognised, and are computed again.
    """
    is_older = manifest["format"] < FORMAT_VERSION
    return is_older and _differences(manifest["identity"], identity) == ["output"]


@contextmanager
def checkpointing(path: Path) -> Iterator[Checkpoint]:
    """Open a checkpoint, and save its latest state however the block ends, even by SIGTERM."""
    checkpoint = Checkpoint(path)
    checkpoint.manifest()
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        try:
            yield checkpoint
        finally:
            with suppress(OSError):  # a failure to save must not hide the block's own error
                checkpoint.flush()
