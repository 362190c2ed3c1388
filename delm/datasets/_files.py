"""Finding or downloading a public dataset's file, and checking that it is intact."""

import gzip
import hashlib
import os
import warnings
import zlib
from collections.abc import Collection
from pathlib import Path

with warnings.catch_warnings(action="ignore"):  # in a notebook, it would ask for ipywidgets
    import pooch

DataHome = str | os.PathLike[str] | None

GZIP_MAGIC = b"\x1f\x8b"


def check_split(split: str, allowed: Collection[str]) -> None:
    if split not in allowed:
        raise ValueError(f"split must be one of {list(allowed)}, not {split!r}.")


def locate(folder: str, url: str, data_home: DataHome, archive_hash: str | None = None) -> Path:
    """Return the path of a local copy of `url`, gzipped or not, downloading it if there is none."""
    name = url.rpartition("/")[2]
    home = data_home or os.environ.get("DELM_DATA")
    cache = Path(data_home or pooch.os_cache("delm")) / folder
    for place in (Path(home) / folder if home else cache, cache):
        for path in (place / name, place / name.removesuffix(".gz")):
            if path.is_file():
                return path
    try:
        return Path(pooch.retrieve(url, archive_hash, fname=name, path=cache))
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not download {url} ({type(error).__name__}). Put the file in a folder "
            f"DIR/{folder}, and set DELM_DATA=DIR."
        ) from error


def read_bytes(path: Path) -> bytes:
    """Return a file's content, decompressed if it is gzipped, whatever its suffix."""
    content = path.read_bytes()
    try:
        return gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    except (OSError, EOFError, zlib.error) as error:
        raise corrupt_file_error(path, str(error)) from error


def check_md5(content: bytes, expected: str, path: Path) -> None:
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != expected:
        raise corrupt_file_error(path, "its checksum differs")


def corrupt_file_error(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is not the published file: {reason}. Delete it, and load again.")
