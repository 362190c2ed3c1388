"""The files of a pretrained network: finding them, pinning them, and loading them once."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from delm.compat import needing

TOKENIZER = "tokenizer.json"
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Repository:
    """A folder or, if it `is_on_hub`, a model's name and revision on the Hugging Face hub."""

    source: str
    is_on_hub: bool
    revision: str | None = None

    def snapshot(self, patterns: list[str]) -> Path:
        """Give the folder, having downloaded any files that match the patterns."""
        if not self.is_on_hub:
            return Path(self.source)
        with self._hub() as hub:
            return Path(
                hub.snapshot_download(self.source, revision=self.revision, allow_patterns=patterns)
            )

    def paths(self, names: tuple[str, ...]) -> list[Path]:
        if self.is_on_hub:  # which is not asked for what its cache holds of a commit
            with self._hub() as hub:
                return [
                    Path(hub.hf_hub_download(self.source, n, revision=self.revision)) for n in names
                ]
        paths = [Path(self.source, name) for name in names]
        if missing := [path for path in paths if not path.is_file()]:
            raise FileNotFoundError(
                f"The pretrained network needs {missing[0]}, which this machine lacks. Copy or "
                "link it there, for the driver and every worker."
            )
        return paths

    @contextmanager
    def _hub(self) -> Iterator[Any]:
        with needing("huggingface_hub", "A network from the hub"):
            import huggingface_hub
            from huggingface_hub import errors
        try:
            yield huggingface_hub
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.source!r} is no file or folder here, and the Hugging Face hub did not give "
                "it. Check its spelling, its revision and the connection, or pass a folder."
            ) from error

    def digest(self, names: tuple[str, ...]) -> str:
        hashed = hashlib.sha256()
        for path in self.paths(names):
            with path.open("rb") as file:
                hashed.update(hashlib.file_digest(file, "sha256").digest())
        return hashed.hexdigest()


@dataclass(frozen=True)
class Runtime:
    """A network that is ready to run, with its tokenizer if it has one."""

    session: Any
    tokenizer: Any


def runtime(
    repository: Repository, files: tuple[str, ...], digest: str, max_tokens: int
) -> Runtime:
    """Load the network that is the first of the `files`, unless they differ from the `digest`."""
    with _LOADING:
        return _loaded(repository, files, digest, max_tokens)


@lru_cache(4)
def _loaded(
    repository: Repository, files: tuple[str, ...], digest: str, max_tokens: int
) -> Runtime:
    with needing("onnxruntime", "A pretrained network"):
        import onnxruntime
    if repository.digest(files) != digest:
        raise ValueError(
            f"The network in {repository.source} is not the one that this model was fitted on, so "
            "its features would mean something else. Restore that network, or fit again."
        )
    paths = repository.paths(files)
    options = onnxruntime.SessionOptions()
    # Each of delm's threads runs rows of its own, so a worker uses just the cores that it has.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    try:
        session = onnxruntime.InferenceSession(paths[0], options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise ValueError(f"{paths[0]} is not an ONNX network that can run here: {error}") from error
    return Runtime(session, _tokenizer(paths[-1], max_tokens) if files[-1] == TOKENIZER else None)


def _tokenizer(path: Path, max_tokens: int) -> Any:
    """Load a tokenizer that never pads, and cuts a text at so many tokens."""
    with needing("tokenizers", "A network of text"):
        from tokenizers import Tokenizer
    cut = {"direction": "Right", "max_length": max_tokens, "strategy": "LongestFirst", "stride": 0}
    settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": cut}
    tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1
