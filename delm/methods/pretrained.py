"""Setting up a pretrained network: its files, its output, and how its input is prepared."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from delm.data.extracted import as_rows, spread_sample
from delm.fitting.recipe import Extraction
from delm.layers import Pretrained
from delm.layers.networks import TOKENIZER, Repository
from delm.maths.images import Layout

_USUAL_FILES: tuple[str, ...] = "onnx/model.onnx", "model.onnx"
_SETTINGS_FILES = TOKENIZER, "*config.json"
_TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_MOST_TOKENS = 512


@dataclass(frozen=True)
class OnnxNetwork(Extraction):
    """Makes a `Pretrained` layer. The settings are those of `PretrainedFeatures`."""

    model: Any
    revision: str | None
    output: str | None
    pooling: str
    channels: str

    def fitted(self, X: Any, seed: int) -> Pretrained:
        repository, folder, files = self._located()
        layer = Pretrained(
            repository.source,
            repository.is_on_hub,
            files,
            repository.digest(files),
            output="",
            pooling=self._pooling(folder) if self.pooling == "auto" else self.pooling,
            width=0,
            row_shape=(),
            revision=repository.revision,
            max_tokens=_max_tokens(folder) if files[-1] == TOKENIZER else 0,
        )
        rows = as_rows(X, layer.takes)
        layer = replace(layer, output=self._output(layer), row_shape=tuple(rows.shape[1:]))
        layer = self._for_input(layer, folder, rows.dtype)
        layer.check(rows.shape[1:], rows.dtype)
        trial = np.array(["a"], object) if layer.takes == "text" else spread_sample(rows.values, 1)
        ((_, values),) = layer.outputs(trial)
        layer = replace(layer, places=self._places(layer, values.shape))
        return replace(layer, width=layer.pooled(values).shape[1])

    def _places(self, layer: Pretrained, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Give the axes of feature maps. Their channels lie where those of the input do."""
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

    def _located(self) -> tuple[Repository, Path, tuple[str, ...]]:
        """Give where the network is, at a revision that cannot move, its folder, and its files."""
        path, names = Path(self.model).absolute(), _USUAL_FILES
        if path.is_file():  # which exporters put in a folder "onnx", below its settings
            home = path.parents[path.parent.name == "onnx"]
            repository, names = Repository(str(home), False), (path.relative_to(home).as_posix(),)
        elif path.is_dir():
            others = [each.name for each in path.glob("*.onnx")]
            repository, names = Repository(str(path), False), (*names, *others * (len(others) == 1))
        elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.onnx)", os.fspath(self.model)):
            repository = Repository(os.fspath(self.model), True, self.revision)
        else:
            raise FileNotFoundError(f"There is no file or folder {path}, and it is no hub name.")
        if self.revision and not repository.is_on_hub:
            raise ValueError(f"revision is for a name on the hub, and {path} is on this machine.")
        folder = repository.snapshot([*(f"{name}*" for name in names), *_SETTINGS_FILES])
        name = next((name for name in names if (folder / name).is_file()), None)
        if name is None:
            raise FileNotFoundError(
                f"{self.model} has no {' or '.join(_USUAL_FILES)}. Pass the .onnx file itself, or "
                "a model that was exported to ONNX, such as Xenova/all-MiniLM-L6-v2."
            )
        if repository.is_on_hub:  # whose cache names a folder by its commit
            repository = replace(repository, revision=folder.name)
        beside = [
            each
            for each in (f"{name}_data", f"{name}.data", TOKENIZER)
            if (folder / each).is_file()
        ]
        return repository, folder, (name, *beside)

    def _pooling(self, folder: Path) -> str:
        modes = _settings(folder, "1_Pooling/config.json")
        chosen = {name for name, is_on in modes.items() if "pooling_mode" in name and is_on}
        if chosen - {"pooling_mode_mean_tokens", "pooling_mode_cls_token"} or len(chosen) > 1:
            raise ValueError(
                f"{self.model} pools by {sorted(chosen)}. Set token_pooling= to go on."
            )
        return "cls" if chosen == {"pooling_mode_cls_token"} else "mean"

    def _output(self, layer: Pretrained) -> str:
        names = [each.name for each in layer.runtime.session.get_outputs()]
        if self.output is not None and self.output not in names:
            raise ValueError(f"The network has no output {self.output!r}. Choose from {names}.")
        is_pooled = "sentence_embedding" in names and self.pooling == "auto"
        return self.output or ("sentence_embedding" if is_pooled else str(names[0]))

    def _for_input(self, layer: Pretrained, folder: Path, dtype: np.dtype) -> Pretrained:
        """Check that the network takes such rows, and say how to prepare any images."""
        first, *others = inputs = layer.runtime.session.get_inputs()
        names = {each.name for each in inputs}
        if (names - _TEXT_INPUTS) if layer.takes == "text" else others:
            raise ValueError(
                f"The network takes {sorted(names)}. delm can give it one array, or the tokens of "
                f"a text if {TOKENIZER} lies beside it."
            )
        if layer.takes == "text":
            return layer
        if settings := _settings(folder, "preprocessor_config.json"):
            image = Layout.of(layer.row_shape, None, self.channels)
            return replace(layer, pixels=settings, channels_first=image.channels_first)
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


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if (path := folder / name).is_file() else {}


def _max_tokens(folder: Path) -> int:
    """Give the length that the network was trained for, if it says so."""
    own = _settings(folder, "sentence_bert_config.json").get("max_seq_length")
    limits = (
        _settings(folder, "tokenizer_config.json").get("model_max_length"),
        _settings(folder, "config.json").get("max_position_embeddings"),
    )
    return int(own or min([_MOST_TOKENS, *filter(None, limits)]))
