"""Building a `Pretrained` layer: finding the network's files, output and preprocessing."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import fsspec
import numpy as np

from delm.compat import needing
from delm.data.extracted import as_extractor_input, evenly_spaced_rows, holds_text_or_files
from delm.data.secrets import without_secrets
from delm.fitting.recipe import ExtractorSpec
from delm.input_types import Data, Json
from delm.layers import Pretrained
from delm.layers.networks import TOKENIZER, Repository, digest_of
from delm.maths.images import Layout
from delm.methods.pretrained_settings import image_settings, text_settings

_USUAL_FILES: tuple[str, ...] = "onnx/model.onnx", "model.onnx"
_SETTINGS_FILES = TOKENIZER, "*config.json", "config_*.json", "modules.json"
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_SOME_IMAGE = b"P5 224 224 255 " + bytes(224 * 224)  # a black one, as a PGM file
_WHOLE_OUTPUT = "sentence_embedding"


@dataclass(frozen=True)
class OnnxNetwork(ExtractorSpec):
    """Builds a `Pretrained` layer from the parameters of `PretrainedFeatures`."""

    model: str | os.PathLike[str]
    revision: str | None
    output: str | None
    pooling: str
    channels: str

    def fitted(self, X: Data, seed: int) -> Pretrained:
        repository, folder, name = self._located()
        with needing("onnx", "A pretrained network"):
            import onnx
        content = repository.read(name)
        try:
            model = onnx.load_model_from_string(content)
        except import_module("google.protobuf.message").DecodeError:
            raise ValueError(f"{self.model} is not an ONNX network. Export it as one.") from None
        weights = {posixpath.join(posixpath.dirname(name), each) for each in _external_files(model)}
        is_text = "input_ids" in [each.name for each in model.graph.input]
        tokenizer = [TOKENIZER] if is_text and folder.settings(TOKENIZER) else []
        files = name, *sorted(weights), *tokenizer
        output = self._output([each.name for each in model.graph.output])
        settings: Json = {"pooling": "mean" if self.pooling == "auto" else self.pooling, "width": 0}
        if files[-1] == TOKENIZER:
            settings = text_settings(folder, self.pooling, output == _WHOLE_OUTPUT)
        digest = digest_of([content, *map(repository.read, files[1:])])
        places: Json = {"files": files, "digest": digest, "output": output}
        layer = Pretrained(row_shape=(), **vars(repository), **places, **settings)
        return self._configured(layer, folder, X)

    def _configured(self, layer: Pretrained, folder: Repository, X: Data) -> Pretrained:
        """Configure the layer for inputs like X, running one row to find the output's width."""
        if layer.takes != "text" and folder.settings("preprocessor_config.json"):
            layer = replace(layer, pixels=image_settings(folder) or {"do_resize": False})
        is_of_cells = layer.takes == "text" or (layer.pixels and holds_text_or_files(X))
        rows = as_extractor_input(X, layer.takes if is_of_cells else "arrays")
        layer = self._checked_input(replace(layer, row_shape=tuple(rows.shape[1:])), rows.dtype)
        layer.check(rows.shape[1:], rows.dtype)
        if is_of_cells:
            trial = np.fromiter(["a" if layer.takes == "text" else _SOME_IMAGE], object)
        else:
            trial = evenly_spaced_rows(rows.values, 1)
        ((_, values),) = layer.outputs(trial)
        layer = replace(layer, places=self._spatial_axes(layer, values.shape))
        return replace(layer, width=layer.pooled(values).shape[1])

    def _spatial_axes(self, layer: Pretrained, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the spatial axes to average in an output of `shape`, laid out like the input."""
        if len(shape) == 3 and layer.takes == "arrays" and not layer.pixels:
            if self.channels == "auto" and self.pooling == "auto" and min(shape[1:]) > 1:
                raise ValueError(
                    f"The network gives {shape[1:]} for a row, and either could be its features. "
                    "Set channels='first' or 'last' to say which."
                )
            return (2,) if self.channels == "first" or shape[2] == 1 else ()
        if len(shape) != 4:
            return ()
        if layer.pixels or len(layer.row_shape) != 3:
            return 2, 3
        first, _, last = layer.row_shape
        is_last = last < first if self.channels == "auto" else self.channels == "last"
        return (1, 2) if is_last else (2, 3)

    def _located(self) -> tuple[Repository, Repository, str]:
        """Return the repository (at a fixed commit), its settings' folder, and the graph's name."""
        if without_secrets(place := os.fspath(self.model)) != place:
            raise ValueError(
                "The network's URL holds a secret, which the model would save. Give the "
                "credentials through the environment or fsspec's configuration."
            )
        repository, given = Repository.of(self.model, self.revision)
        folder = repository
        if repository.is_on_hub:
            path = repository.downloaded([*_USUAL_FILES, *_SETTINGS_FILES])
            repository, folder = replace(repository, revision=path.name), Repository(str(path))
        elif self.revision:
            raise ValueError(f"revision is for a name on the hub, and {place} is not one.")
        filesystem, root = fsspec.url_to_fs(folder.source)
        names = [given] if given else _USUAL_FILES
        found = [name for name in names if filesystem.isfile(f"{root}/{name}")]
        if not (found or given) and len(others := filesystem.glob(f"{root}/*.onnx")) == 1:
            found = [posixpath.basename(others[0])]
        if not found:
            raise FileNotFoundError(
                f"There is no {' or '.join(names)} in {repository.source}. Pass an .onnx file, its "
                "folder, or the hub's name of an ONNX model, such as Xenova/all-MiniLM-L6-v2."
            )
        return repository, folder, found[0]

    def _output(self, names: list[str]) -> str:
        if self.output is not None and self.output not in names:
            raise ValueError(f"The network has no output {self.output!r}. Choose from {names}.")
        is_pooled = _WHOLE_OUTPUT in names and self.pooling == "auto"
        return self.output or (_WHOLE_OUTPUT if is_pooled else names[0])

    def _checked_input(self, layer: Pretrained, dtype: np.dtype) -> Pretrained:
        """Check that the ONNX network accepts X, and record whether images have channels first."""
        first, *others = inputs = layer.runtime().session.get_inputs()
        names = {each.name for each in inputs}
        if (names - _TEXT_INPUTS) if layer.takes == "text" else others:
            raise ValueError(
                f"The network takes {sorted(names)}. delm can give it one array, or the tokens of "
                f"a text if {TOKENIZER} lies beside it."
            )
        if layer.takes != "arrays":
            return layer
        if layer.pixels:
            image = Layout.of(layer.row_shape, None, self.channels)
            return replace(layer, channels_first=image.channels_first)
        if dtype == np.uint8 and len(layer.row_shape) > 1 and "float" in first.type:
            raise ValueError(
                "The network does not say how its images are scaled. Put its "
                "preprocessor_config.json beside it, or pass floats, scaled as in its training."
            )
        wanted = first.shape[1:]
        if len(wanted) != len(layer.row_shape) or any(
            isinstance(size, int) and size != own
            for size, own in zip(wanted, layer.row_shape, strict=True)
        ):
            raise ValueError(
                f"The network takes rows of the shape {tuple(wanted)}, and those of X have "
                f"{layer.row_shape}. Transpose or reshape them to match."
            )
        return layer


def _external_files(message: Any) -> Iterator[str]:
    """Yield the names of the external weight files in an ONNX protobuf message, recursively."""
    yield from (e.value for e in getattr(message, "external_data", ()) if e.key == "location")
    for field, value in () if hasattr(message, "external_data") else message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(part)
