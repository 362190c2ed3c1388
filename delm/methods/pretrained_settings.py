"""Reading the configuration files that sentence-transformers and transformers publish.

A setting that delm does not support raises an error that names it.
"""

from delm.input_types import Json
from delm.layers.networks import TOKENIZER, Repository
from delm.layers.pretrained import POOLINGS

_USUAL_TOKENS = 512
_NO_LIMIT = 10**9  # a tokenizer's maximum length of this or more means "unknown"
_OLDER_POOLINGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_PLAIN_MODULES = {"Transformer", "Pooling", "Normalize"}

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_BICUBIC = _HALVES | {"resample": 3}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP = _CROPPED | {
    "size": 224,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The image processors that only resize, crop and scale, each with its own defaults.
_PROCESSORS: dict[str, Json] = {
    "": {},
    "Beit": _BICUBIC | {"size": 224, "crop_size": 224},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": _BICUBIC | {"size": 384, "crop_pct": 0.875},
    "DeiT": _BICUBIC | _CROPPED | {"size": 256},
    "MobileNetV2": _HALVES | _CROPPED | {"size": 256},
    "Siglip": _BICUBIC | {"size": {"height": 224, "width": 224}},
    "ViT": _HALVES | {"size": 224},
}
# For these, one number as the size is the shortest edge. For the others it is both edges.
_BY_SHORTEST_EDGE = {"Bit", "CLIP", "ConvNext", "MobileNetV2", "Siglip"}
_CONVNEXT_WARPS_FROM = 384
_IMAGE_STEPS = {"size", "crop_size", "crop_pct", "resample", "rescale_factor", *_HALVES} | {
    f"do_{step}" for step in ("resize", "center_crop", "rescale", "normalize", "convert_rgb")
}
_NO_IMAGE_STEPS = {
    "image_processor_type",
    "feature_extractor_type",
    "processor_class",
    "transformers_version",
    "do_reduce_labels",
    "reduce_labels",
    "data_format",
    "default_to_square",
    "_valid_processor_keys",
}


def text_settings(folder: Repository, pooling: str, is_whole: bool) -> Json:
    """Read a text network's pooling, prompt and truncation, as fields of `Pretrained`.

    `is_whole` means that the graph itself pools the tokens and applies any further modules.
    """
    own, tokenizer = map(folder.settings, ["sentence_bert_config.json", "tokenizer_config.json"])
    model = folder.settings("config_sentence_transformers.json")
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    if own.get("processing_kwargs"):
        raise ValueError("The network sets processing_kwargs, which delm does not follow.")
    if pooling == "auto":
        pooling = _pooling(folder, bool(prompt), is_whole)
    return {
        "pooling": pooling,
        "prompt": prompt,
        "lowercases": bool(own.get("do_lower_case")),
        "max_tokens": int(own.get("max_seq_length") or _most_tokens(folder, tokenizer)),
        "cut_side": tokenizer.get("truncation_side", "right"),
        "width": model.get("truncate_dim") or 0,
    }


def _most_tokens(folder: Repository, tokenizer: Json) -> int:
    positions = folder.settings("config.json").get("max_position_embeddings")
    limits = [n for n in (tokenizer.get("model_max_length"), positions) if n and 0 < n < _NO_LIMIT]
    if limits:
        return int(min(limits))
    truncation = folder.settings(TOKENIZER).get("truncation") or {}
    return int(truncation.get("max_length", _USUAL_TOKENS))


def _pooling(folder: Repository, has_prompt: bool, is_whole: bool) -> str:
    modules = {m["type"].rpartition(".")[2]: m["path"] for m in folder.settings("modules.json")}
    settings = folder.settings(f"{modules.get('Pooling', '1_Pooling')}/config.json")
    older = [mode for key, mode in _OLDER_POOLINGS.items() if settings.get(key)]
    modes = settings.get("pooling_mode", older or "mean")
    first, *others = [modes] if isinstance(modes, str) else modes
    unknown = []
    if has_prompt and not settings.get("include_prompt", True):
        unknown.append("include_prompt=false")
    if not is_whole:
        unknown += [f"a {name} module" for name in modules if name not in _PLAIN_MODULES]
        unknown += [f"pooling_mode={modes}"] * bool(others or first not in POOLINGS)
    if unknown:
        raise ValueError(
            f"The network has {' and '.join(unknown)}, which delm does not follow. Export it with "
            "a 'sentence_embedding' output, or set token_pooling to pool its tokens plainly."
        )
    return "mean" if is_whole else str(first)


def image_settings(folder: Repository) -> Json:
    """Read preprocessor_config.json, filling in its defaults and making its sizes explicit."""
    given = {k: v for k, v in folder.settings("preprocessor_config.json").items() if v is not None}
    name = given.get("image_processor_type") or given.get("feature_extractor_type", "")
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    unknown = [k for k, v in given.items() if v and k not in _IMAGE_STEPS | _NO_IMAGE_STEPS]
    unknown += [f"the processor {name}"] * (kind not in _PROCESSORS)
    settings = _PROCESSORS.get(kind, {}) | {k: v for k, v in given.items() if k in _IMAGE_STEPS}
    size = settings.get("size")
    if isinstance(size, int) and kind in _BY_SHORTEST_EDGE:
        size = settings["size"] = {"shortest_edge": size}
    if isinstance(size, dict):
        extra = size.keys() - {"height", "width", "shortest_edge"}
        unknown += [f"size.{key}" for key in sorted(extra) if size[key]]
    if unknown:
        raise ValueError(
            f"preprocessor_config.json has {', '.join(unknown)}, which delm does not follow. "
            "Prepare the images yourself, and pass them as floats to the .onnx file alone."
        )
    if kind == "ConvNext":
        edge, share = settings["size"]["shortest_edge"], settings.pop("crop_pct")
        cropped = {"size": {"shortest_edge": int(edge / share)}, "crop_size": edge}
        settings |= {"size": edge} if edge >= _CONVNEXT_WARPS_FROM else _CROPPED | cropped
    elif kind:
        settings.pop("crop_pct", None)  # the other processors ignore it
    return settings
