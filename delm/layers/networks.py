"""Locating a pretrained network's files, verifying their hash, and loading them once."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import fsspec

from delm.compat import needing

TOKENIZER = "tokenizer.json"
_LOADING = threading.Lock()

# Runs a function that reads a network's files on a machine that can reach them.
Fetch = Callable[[Callable[[], list[bytes]]], list[bytes]]


@dataclass(frozen=True)
class Repository:
    """The location of a pretrained network: a folder, a URL or a Hugging Face hub repository."""

    source: str
    is_on_hub: bool = False
    revision: str | None = None

    @classmethod
    def of(cls, model: str | os.PathLike[str], revision: str | None) -> tuple[Self, str | None]:
        """Parse `model` into its repository and, if it names one file, that file's path there."""
        place = os.fspath(model)
        if "://" not in place:
            if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)", place) and not Path(place).exists():
                return cls(place, True, revision), None
            place = Path(place).absolute().as_posix()
        if not (place.endswith(".onnx") or Path(place).is_file()):
            return cls(place.rstrip("/")), None
        # Exporters put the graph in a subfolder "onnx" of the folder that has the settings.
        home = place.rpartition("/")[0].removesuffix("/onnx")
        return cls(home), place[len(home) + 1 :]

    def downloaded(self, patterns: list[str]) -> Path:
        """Download the hub files that match `patterns`. Return their folder, named by commit."""
        with self._hub() as hub:
            return Path(
                hub.snapshot_download(self.source, revision=self.revision, allow_patterns=patterns)
            )

    def read(self, name: str) -> bytes:
        if self.is_on_hub:  # a cached file of a pinned commit needs no connection
            with self._hub() as hub:
                path = hub.hf_hub_download(self.source, name, revision=self.revision)
            return Path(path).read_bytes()
        filesystem, root = fsspec.url_to_fs(self.source)
        try:
            return bytes(filesystem.cat_file(f"{root}/{name}"))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"The pretrained network needs {self.source}/{name}, which is not there. Copy or "
                "link it there, or name its new place with set_params(features__model=...)."
            ) from None

    def settings(self, name: str) -> Any:
        """Read a JSON file from the repository, or return an empty dict if it is absent."""
        try:
            return json.loads(self.read(name))
        except FileNotFoundError:
            return {}

    @contextmanager
    def _hub(self) -> Iterator[Any]:
        with needing("huggingface_hub", "A network from the hub"):
            import huggingface_hub
            from huggingface_hub import errors
        try:
            yield huggingface_hub
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.source!r} is not a local path, and the Hugging Face hub did not return "
                "it. Check its spelling, its revision and the connection, or pass a folder."
            ) from error


def digest_of(contents: Sequence[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in contents)).hexdigest()


@dataclass(frozen=True)
class Runtime:
    """A loaded ONNX Runtime session, with the network's tokenizer if it takes text.

    `runs_singly` is true if its batch size is fixed at 1, or if rows in a batch affect each other.
    """

    session: Any
    tokenizer: Any
    runs_singly: bool


@dataclass(frozen=True)
class PinnedFiles:
    """A pretrained network's files (graph first), their expected hash, and text truncation."""

    repository: Repository
    names: tuple[str, ...]
    digest: str
    max_tokens: int
    cut_side: str
    fetch: Fetch | None = field(default=None, compare=False)

    def read(self) -> list[bytes]:
        contents = list(map(self.repository.read, self.names))
        if digest_of(contents) != self.digest:
            raise ValueError(
                f"The network in {self.repository.source} is not the one that this model was "
                "fitted on, so its features would mean something else. Restore that network, or "
                "fit again."
            )
        return contents

    def runtime(self) -> Runtime:
        """Load the network, once in each process, using `fetch` if its files are unreachable."""
        with _LOADING:
            return _loaded(self)


@lru_cache(4)
def _loaded(files: PinnedFiles) -> Runtime:
    try:
        contents = files.read()
    except Exception:  # each file system raises its own types
        if files.fetch is None:
            raise
        contents = files.fetch(replace(files, fetch=None).read)
    session = _session(files, contents)
    # Dynamic quantisation takes one scale for a whole batch.
    runs_singly = b"DynamicQuantize" in contents[0] or session.get_inputs()[0].shape[:1] == [1]
    is_text = files.names[-1] == TOKENIZER
    return Runtime(session, _tokenizer(contents[-1], files) if is_text else None, runs_singly)


def _session(files: PinnedFiles, contents: list[bytes]) -> Any:
    with needing("onnxruntime", "A pretrained network"):
        import onnxruntime
    options = onnxruntime.SessionOptions()
    # Each of delm's threads runs rows of its own, so a worker uses just the cores that it has.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # Give ONNX Runtime copies of the exact bytes that were verified. It rejects symbolic links.
    with TemporaryDirectory(prefix="delm-network-", ignore_cleanup_errors=True) as folder:
        paths = [Path(folder, name).resolve() for name in files.names]
        for name, path, content in zip(files.names, paths, contents, strict=True):
            if not path.is_relative_to(Path(folder).resolve()):
                raise ValueError(f"The network's file {name} must lie in its own folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        try:
            return onnxruntime.InferenceSession(paths[0], options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base
            place = f"{files.repository.source}/{files.names[0]}"
            raise ValueError(
                f"{place} is not an ONNX network that can run here: {error}"
            ) from error


def _tokenizer(content: bytes, files: PinnedFiles) -> Any:
    """Load a tokenizer that never pads, and that truncates a text to `files.max_tokens`."""
    with needing("tokenizers", "A network of text"):
        from tokenizers import Tokenizer
    cut = {"direction": files.cut_side.title(), "max_length": files.max_tokens}
    cut |= {"strategy": "LongestFirst", "stride": 0}
    settings = json.loads(content) | {"padding": None, "truncation": cut}
    tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1
