"""The parts of a causal transformers model: its blocks, what runs before them, and what runs after."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from shardpipe.compat.copies import Part, StandIn, twin, with_parts
from shardpipe.compat.vision import image_token
from shardpipe.partition.model.rope import rope_limit
from shardpipe.partition.model.tasks import Task, task_of

CACHE_NAMES = ("cache", "cache_params", "past_key_values")
EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_OTHER_MEDIA = ("vision", "visual", "audio", "image", "projector")
SCORE_NAMES = ("score", "classifier")
_TRACED_IDS = (3, 1, 2)  # Not consecutive, so that they cannot be taken for positions.


class Reached(Exception):  # Not an error: it ends a model's forward early.
    def __init__(self, value: object = None) -> None:
        self.value = value


@dataclass(frozen=True)
class Anatomy:
    """Module names are those of `model`. Finding them reads no weights, so `model` may be on `meta`."""

    model: PreTrainedModel  # Without any PEFT wrapper.
    task: Task
    block_list: str
    blocks: tuple[str, ...]
    prelude: tuple[str, ...]  # With the first stage.
    towers: tuple[str, ...]  # Those of the prelude that only images or sound go through.
    epilogue: tuple[str, ...]  # With the last stage.
    embedding: str
    head: str | None  # A classifier's is the layer that scores each token. A backbone has none.
    width: int  # Of `inputs_embeds`.
    vocab_size: int
    max_positions: int | None  # Rows in a table of positions, if the model has one.
    rope_limit: int | None  # Past this length, rotary tables (or the keys that Doge keeps) depend on a call's length.
    keywords: frozenset[str]  # Those that the model's forward names.
    features: Mapping[str, tuple[int, ...]]  # Of each part of the prelude whose output is [rows, tokens, *features].

    @property
    def parts(self) -> tuple[str, ...]:
        """The modules that are placed whole, each on one device."""
        return (*self.prelude, *self.blocks, *self.epilogue)

    @property
    def cache_keyword(self) -> str:
        return next((name for name in CACHE_NAMES if name in self.keywords), "past_key_values")

    @property
    def padding_limit(self) -> int:
        """Rows are never padded past this. Some models build a table of their config's length in each forward."""
        declared = getattr(self.model.config, "max_seq_len", None)
        return min(limit for limit in (self.max_positions, self.rope_limit, declared, sys.maxsize) if limit)

    @property
    def left_padding_limit(self) -> int:
        """In wider batches a row's result depends on their width. Llama 4 scales a query by its column from there."""
        config = self.model.config.get_text_config()
        scaled_from = getattr(config, "attn_temperature_tuning", False) and config.floor_scale - 1
        return min(limit for limit in (self.rope_limit, scaled_from, sys.maxsize) if limit)

    @property
    def filler_id(self) -> int:
        """What a model that needs ids is given at soft tokens."""
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < self.vocab_size else 0

    @property
    def dtype(self) -> torch.dtype:
        """Of `inputs_embeds`. The first weight is the table itself, also under a PEFT layer."""
        return next(self.module(self.embedding).parameters()).dtype

    @property
    def head_module(self) -> nn.Module:
        return nn.Identity() if self.head is None else self.module(self.head)

    @property
    def is_head_the_embedding(self) -> bool:
        """Then the first stage has all that the head needs."""
        head = self.head_module
        is_plain = type(head) is nn.Linear and head.bias is None
        return is_plain and any(weight is head.weight for weight in self.module(self.embedding).parameters())

    def module(self, name: str) -> nn.Module:
        return self.model.get_submodule(name)

    def by_token(self, model: nn.Module, **inputs: object) -> Tensor:
        """What probes compare: a language model's logits, and otherwise the last hidden state.

        `model` is this one, or a copy with the same head. A classifier's few scores could hide a fault.
        """
        if self.task is not Task.CLASSIFIER:
            return getattr(model(**inputs, **logits_only(self.model)), self.task.field)

        def stop(_head: nn.Module, args: tuple[Tensor, ...], _scores: object) -> None:
            raise Reached(args[0])

        try:
            with self.head_module.register_forward_hook(stop):
                model(**inputs, **logits_only(self.model))
        except Reached as reached:
            return cast(Tensor, reached.value)
        raise ValueError(f"its forward does not call `{self.head}`")


def extra_outputs(model: PreTrainedModel) -> list[str]:
    """The keywords for outputs beside the logits that the model's config switches on."""
    config = model.config.get_text_config()
    return [name for name in EXTRA_OUTPUTS if getattr(config, name, False)]


def logits_only(model: PreTrainedModel) -> dict[str, object]:
    """Keywords for a forward that makes no cache and collects nothing, whatever the config says."""
    return {"use_cache": False, "return_dict": True, **dict.fromkeys(extra_outputs(model), False)}


def base_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model itself, given it or a PEFT model over it."""
    base = model if isinstance(model, PreTrainedModel) else getattr(model, "get_base_model", lambda: model)()
    if not isinstance(base, PreTrainedModel):
        raise TypeError(
            f"{type(model).__name__} is not a transformers causal LM or a PEFT model over one. "
            "Give other models as hand-built stages: ShardedModel(stages=[(device, module), ...])."
        )
    return base


def find_anatomy(model: nn.Module) -> Anatomy:
    base = base_model(model)
    task = task_of(base)
    names = {module: name for name, module in reversed(list(base.named_modules()))}
    embedding, head = names.get(base.get_input_embeddings()), names.get(_find_head(base, task))
    if embedding is None:
        raise ValueError(f"{type(base).__name__} cannot be split: it has no single table of token embeddings.")
    block_list = _find_block_list(base)
    blocks = tuple(f"{block_list}.{i}" for i in range(len(base.get_submodule(block_list))))
    outer = [name for name in _branches(base, "", [block_list, embedding, head or ""]) if name != block_list]
    called, features, max_positions = _trace_prelude(base, outer, block_list, embedding)
    # Whatever a vision-language model has beside its language model and its head is for other media.
    decoder = f"{block_list.rpartition('.')[0]}." if image_token(base) is not None else ""
    is_media = {name: any(word in name for word in _OTHER_MEDIA) or not name.startswith(decoder) for name in outer}
    towers = tuple(name for name in outer if is_media[name] and name not in called and name != head)
    prelude = [name for name in outer if name in called or name in towers]
    prelude.sort(key=lambda name: name != embedding)  # A tied weight lives with the first part that has it.
    return Anatomy(
        model=base,
        task=task,
        block_list=block_list,
        blocks=blocks,
        prelude=tuple(prelude),
        towers=towers,
        epilogue=tuple(name for name in outer if name not in prelude),
        embedding=embedding,
        head=head,
        width=features[embedding][-1],
        vocab_size=next(base.get_submodule(embedding).parameters()).shape[0],
        max_positions=max_positions or _buffered_positions(base),
        rope_limit=rope_limit(base) or getattr(base.config, "keep_window_size", None),
        keywords=keywords_of(base),
        features=features,
    )


def keywords_of(module: nn.Module) -> frozenset[str]:
    """A subclass whose forward names no cache passes it on, under the name that its parent gives it."""
    forwards = (vars(each)["forward"] for each in type(module).__mro__ if "forward" in vars(each))
    own, *inherited = (frozenset(inspect.signature(forward).parameters) for forward in forwards)
    caches = next((found for names in (own, *inherited) if (found := names.intersection(CACHE_NAMES))), ())
    return own.union(caches) - {"self", "kwargs"}


def _find_head(model: PreTrainedModel, task: Task) -> nn.Module:
    """An identity, which is no part of the model, if it has none."""
    if task is not Task.CLASSIFIER:
        return (model.get_output_embeddings() if task is Task.LM else None) or nn.Identity()
    for name in (name for name in SCORE_NAMES if name in model._modules):
        return model.get_submodule(name)
    raise ValueError(
        f"{type(model).__name__} cannot be split: it has no `score` layer. Shard its `base_model`, and apply the head "
        "to that one's `last_hidden_state`."
    )


def _find_block_list(model: PreTrainedModel) -> str:
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) and not any(word in name for word in _OTHER_MEDIA)
    }
    declared = [name for name, blocks in lists.items() if type(blocks[0]).__name__ in (model._no_split_modules or ())]
    if not lists:
        raise ValueError(f"{type(model).__name__} cannot be split: it has no list of blocks.")
    return max(declared or lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))


def _branches(module: nn.Module, prefix: str, targets: list[str]) -> Iterator[str]:
    """The largest submodules that have no target strictly inside them."""
    for child_name, child in module._modules.items():
        name = prefix + child_name
        if child is None:
            continue
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict) and name not in targets
        if is_container or any(target.startswith(name + ".") for target in targets):
            yield from _branches(child, name + ".", targets)
        else:
            yield name


class _PositionTables(TorchFunctionMode):
    """Notes how many positions fit in each table that is indexed by consecutive numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is functional.embedding:
            assert isinstance(args[0], Tensor) and isinstance(args[1], Tensor)
            indices, table = args[0].flatten(), args[1]
            if len(indices) == len(_TRACED_IDS) and bool((indices.diff() == 1).all()):
                self.sizes.append(len(table) - int(indices[0]))
        return func(*args, **(kwargs or {}))


def _trace_prelude(
    model: PreTrainedModel, outer: list[str], block_list: str, embedding: str
) -> tuple[set[str], dict[str, tuple[int, ...]], int | None]:
    """Run up to the first block, on weights that take no memory, to see which modules come first."""

    def hollow(tensor: Tensor) -> Tensor:
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)

    def stop(*_args: object, **_kwargs: object) -> None:
        raise Reached

    def hollow_weight(tensor: Tensor) -> Tensor:
        return hollow(tensor) if isinstance(tensor, nn.Parameter) else hollow(tensor).clone()  # Buffers get written.

    def note_output(name: str, _module: nn.Module, _args: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim > 2 and output.shape[:2] == (1, len(_TRACED_IDS)):
            features[name] = tuple(output.shape[2:])

    hollowed = twin(model, hollow).eval()
    called, features = {embedding}, dict[str, tuple[int, ...]]()
    copies = {name: twin(model.get_submodule(name), hollow_weight).eval() for name in outer}
    for name in outer:
        copies[name].register_forward_hook(partial(note_output, name))
        for module in copies[name].modules():
            module.register_forward_pre_hook(lambda *_, name=name: called.add(name))
    blocks: list[Part] = [StandIn(block, stop) for block in hollowed.get_submodule(block_list).children()]
    with torch.no_grad(), torch.device("cpu"), _PositionTables() as tables:
        ids = torch.tensor([_TRACED_IDS])
        try:
            features[embedding] = (copies[embedding](ids).shape[-1],)
            with suppress(Reached):
                with_parts(hollowed, {**copies, block_list: blocks})(input_ids=ids, **logits_only(model))
        except Exception as error:
            writes = "written-to tensor" in str(error)  # Probes share the real weights, and would change them too.
            reason = "its forward changes its own weights" if writes else f"it fails on plain ids ({error})"
            raise ValueError(f"{type(model).__name__} cannot be split: {reason}.") from error
    return called, features, min(tables.sizes, default=None)


def _buffered_positions(model: PreTrainedModel) -> int | None:
    """GPT-J and its kin keep a fixed table of sines, one row a position."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = (buffer for name, buffer in model.named_buffers() if buffer.ndim == 2 and "pos" in name)
    return limit if any(len(table) == limit for table in tables) else None
