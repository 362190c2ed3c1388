"""Checkpoints: a folder of entries, each an .npz file that appears whole or not at all."""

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
from delm.maths.devices import HOST
from delm.settings import current_settings
from delm.storage.encoding import decode, encode
from delm.storage.stores import Location, Path

FORMAT_VERSION = 3
_MANIFEST = "delm-checkpoint"
# Defaults of earlier formats, and what they are now.
_NEW_DEFAULTS = {
    "loss": ("squared_error", "auto"),
    "hidden_layer_sizes": ("(100, 500)", "auto"),
    "n_hidden": ("1000", "None"),
    "validation_fraction": (f"{0.1:.17g}", f"{0.2:.17g}"),
}
_DRAFT, _KEPT = ".delm-draft", ".earlier-format"
# Saving takes at most this share of the time, and is not tried more often than this.
_SHARE_OF_TIME, _LEAST_SECONDS = 0.05, 1.0


class Checkpoint(Journal):
    is_kept = True

    def __init__(self, path: Path) -> None:
        self._place = Location(path, current_settings().storage_options)
        self._files = self._place.filesystem
        self._offered: dict[str, Any] = {}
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

    def save(self, name: str, contents: Any) -> None:
        if not self.is_kept:
            return
        started = time.monotonic()
        arrays: dict[str, Any] = {}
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

    def offer(self, name: str, contents: Any) -> None:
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
        self.flush()  # a pass is of use only together with the state that it began from
        self._n_passes += 1
        return f"pass.{self._scope}.{self._n_passes}"

    def _drop_passes(self, keep: str | None) -> None:
        for name in self._names():
            is_pass = name.startswith("pass.") and name.endswith((".npz", _DRAFT))
            if is_pass and not name.startswith(f"pass.{keep}."):
                self._files.rm_file(f"{self._place.path}/{name}")

    def manifest(self) -> dict[str, Any] | None:
        """None for a new checkpoint. Raises if the folder holds something else."""
        is_file = self._place.exists() and not self._files.isdir(self._place.path)
        if not is_file and (manifest := self.load(_MANIFEST)) is not None:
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

    def chosen(self) -> dict[str, Any]:
        """Give what the run that began the checkpoint chose, if there was one."""
        manifest = self.manifest()
        return _migrated(manifest)["chosen"] if manifest else {}

    def upgrade(self, identity: dict[str, Any], is_encoded: bool, has_means: bool) -> None:
        """Bring a fit's checkpoint from an earlier format, which held out other rows.

        Finished layers stay, unless they rest on an earlier encoding of a table or on its target
        means. All other work is set aside, and done again.
        """
        if not (old := self.manifest()) or old["format"] == FORMAT_VERSION:
            return
        new = _migrated(old)
        then = new["identity"]
        then |= {
            name: change[1]
            for name, change in _NEW_DEFAULTS.items()
            if (then.get(name), identity.get(name)) == change
        }
        differences = {name for name in then if identity.get(name) != then[name]}
        is_as_long = then["data"].partition("×")[0] == identity["data"].partition("×")[0]
        if differences - {"columns", "data", "validation data"} or not is_as_long:
            return
        if differences and not (is_encoded and old["format"] == 1):
            return
        if differences:
            new["identity"] = identity
            warnings.warn(
                "The checkpoint was begun on an earlier encoding of this table, or on another "
                f"table, so the fit starts again. Its files are kept, with the suffix {_KEPT}.",
                stacklevel=2,
            )
        finished = "" if differences or has_means else r"|features|(earlier-rows-)?layer-\d+"
        self._files.copy(self._path(_MANIFEST), self._path(_MANIFEST) + _KEPT)
        for name in self._names():
            if name.endswith(".npz") and not re.fullmatch(_MANIFEST + finished, name[:-4]):
                self._files.mv(path := f"{self._place.path}/{name}", path + _KEPT)
        self.save(_MANIFEST, new)

    def bind(self, engine: Engine, identity: dict[str, Any], **chosen: Any) -> dict[str, Any]:
        """Start the checkpoint of this work, or go on with it. Gives what its first run `chosen`.

        The passes are then cut as they were in that run, whatever the workers are now.
        """
        if (manifest := self.manifest()) is None:
            if is_local(self._files):
                os.makedirs(self._place.path, exist_ok=True)
            manifest = {"format": FORMAT_VERSION, "identity": identity, "chosen": chosen}
            self.save(_MANIFEST, manifest | {"layout": engine.partitioning.stored()})
        else:
            for name, then in _migrated(manifest)["identity"].items():
                if (now := identity.get(name)) != then:
                    raise ValueError(
                        f"The checkpoint {self._place.url} is of other work: its {name} was "
                        f"{then}, and is now {now}. Restore that to resume; or choose another "
                        "folder, or delete this one, to start again."
                    )
            engine.partitioning = Partitioning.restored(manifest["layout"])
        engine.journal = self
        return dict(manifest["chosen"])


def _migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """Migrate a manifest. Format 1 spelt MLMO-ELM's "auto" activation and start in other ways."""
    identity, chosen = dict(manifest["identity"]), dict(manifest["chosen"])
    if manifest["format"] == 1 and "encoder_alpha" in identity:
        start, is_automatic, _ = identity.get("start", "").partition(", with its own activation")
        if is_automatic:
            identity |= {"start": start, "activation": "auto"}
        elif not start:  # there was one way to start, and "auto" was "sigmoid"
            chosen["start"] = "random"
            if identity["activation"] == "sigmoid":
                del identity["activation"]
    chosen.pop("edition", None)
    return manifest | {"format": FORMAT_VERSION, "identity": identity, "chosen": chosen}


@contextmanager
def checkpointing(path: Path) -> Iterator[Checkpoint]:
    """However the block ends, the latest state is saved. SIGTERM ends it too."""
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
            with suppress(OSError):  # a failure here must not hide the work's own
                checkpoint.flush()
