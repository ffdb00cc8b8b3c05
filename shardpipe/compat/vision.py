"""The conventions of transformers' vision-language models, which no base class states."""

import inspect
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Cache,
    PreTrainedConfig,
    PreTrainedModel,
)

PIXELS, GRID = "pixel_values", "image_grid_thw"
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # A processor gives 1 at image tokens, and 0 at text.
_SHIFTS = "_shardpipe_image_shifts"  # On a cache itself, so that its copies have it too.


def is_about_images(keyword: str) -> bool:
    return any(word in keyword for word in ("pixel", "image")) and "video" not in keyword


def has_pixels(keywords: Iterable[str]) -> bool:
    """Of images or of videos. The model then needs ids, which say where those go."""
    return any(name.startswith(PIXELS) for name in keywords)


def sees_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: PreTrainedConfig, vision: bool) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    """Some checkpoints have two classes, one with the vision tower and one without. `vision` chooses between them."""
    has_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    )
    return AutoModelForImageTextToText if sees_images(config) and (vision or not has_causal) else AutoModelForCausalLM


def image_token(model: PreTrainedModel) -> int | None:
    """The id that stands in a row for each of an image's features."""
    token = getattr(model.config, "image_token_id", None)
    return token if isinstance(token, int) and _method(model, "get_image_features") else None


def is_for_images(model: PreTrainedModel, keyword: str) -> bool:
    """Whether a processor makes this keyword for the model's images."""
    return (is_about_images(keyword) or keyword in TOKEN_TYPES) and image_token(model) is not None


def image_features(model: PreTrainedModel, images: Mapping[str, Tensor]) -> list[Tensor]:
    method = _method(model, "get_image_features")
    assert method is not None
    features: Tensor | Iterable[Tensor] = vars(method(**images, return_dict=True))["pooler_output"]
    return [features] if isinstance(features, Tensor) else list(features)


def has_image_positions(model: PreTrainedModel) -> bool:
    """Whether images move the positions of tokens, and give them several axes."""
    has_positions = _method(model, "get_rope_index") is not None
    if has_positions and not any("rope_deltas" in vars(each) for each in (model, model.base_model)):
        raise RuntimeError(
            f"{type(model).__name__} has no `rope_deltas`, where shardpipe reads how far images move positions"
            ": upgrade shardpipe, or install an older transformers."
        )
    return has_positions


def image_positions(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensor:
    """[axes, rows, tokens] for such a model, from whole rows."""
    method = _method(model, "get_rope_index")
    assert method is not None
    result = method(**{name: inputs[name] for name in inputs.keys() & inspect.signature(method).parameters})
    assert isinstance(result, tuple)
    return result[0]


def forget_images(modules: Iterable[nn.Module]) -> None:
    """Such a model remembers how far its last call's images moved the positions, and applies that to embeddings."""
    for state in map(vars, modules):
        if state.get("rope_deltas") is not None:
            state["rope_deltas"] = None


def image_shifts(model: PreTrainedModel) -> Tensor | None:
    """[rows, 1]: how far images have moved the positions of the tokens to come, as the model remembers it."""
    shifts: Tensor | None = vars(model.base_model).get("rope_deltas")
    return shifts


def note_images(model: PreTrainedModel, cache: object) -> None:
    """After a call that filled `cache`. Other calls may come before the one that goes on from it."""
    if isinstance(cache, Cache) and "rope_deltas" in vars(model.base_model):
        setattr(cache, _SHIFTS, image_shifts(model))


def recall_images(model: PreTrainedModel, cache: object) -> None:
    """Before a call that goes on from `cache`."""
    if hasattr(cache, _SHIFTS):
        vars(model.base_model)["rope_deltas"] = getattr(cache, _SHIFTS)


def _method(model: PreTrainedModel, name: str) -> Callable[..., object] | None:
    return getattr(model.base_model, name, None) or getattr(model, name, None)
