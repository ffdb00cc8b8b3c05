"""Tries each fast path on a few tokens, against the model's own forward, before it is trusted.

Probes run on a twin of the model, so they fire no hook, change no mode and leave the generators as they were.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from shardpipe.compat.copies import twin
from shardpipe.compat.modes import outside_checkpoint, outside_dispatch_modes
from shardpipe.compat.transforms import outside_transforms, untransformed
from shardpipe.kernels.dropout import DropoutKeys, KeyedDropout
from shardpipe.partition.anatomy import Anatomy, find_anatomy, logits_only
from shardpipe.partition.masks import Pack, takes_masks
from shardpipe.partition.past import KeysValues, Past
from shardpipe.partition.placement import Placement
from shardpipe.partition.probing.generating import generated_logits
from shardpipe.partition.probing.head_form import HeadForm, find_head_form
from shardpipe.partition.probing.narrow import narrow_model
from shardpipe.partition.probing.no_backward import find_no_backward
from shardpipe.partition.probing.own_code import is_stock, woken_weights
from shardpipe.partition.probing.own_loss import try_loss
from shardpipe.partition.probing.settings import changed_settings, read_settings
from shardpipe.partition.probing.special_ids import fields_of_odd_ids, special_ids
from shardpipe.partition.probing.structure import trace_structure
from shardpipe.partition.probing.top_k import TopK
from shardpipe.partition.rope import reset_rope
from shardpipe.partition.stage import Move, Shell

# The longer row has a length that no count of heads is likely to equal. The shorter starts as it does.
_LONG, _SHORT, _COMMON = (5, 9, 4, 12, 7, 13, 6), (5, 9, 4, 11), 3
_LABELS = (6, 13, -100, 12, 4, 9, 5)
# Rounding moves logits by less than this share of their norm; a wrong position or mask moves them by far more.
_TOLERANCE = {torch.bfloat16: 8e-2, torch.float16: 2e-2}
_FP32_TOLERANCE, _TF32_TOLERANCE = 1e-4, 2e-2


@dataclass(frozen=True)
class Randomness:
    dropout: bool = False
    other: bool = False  # Draws that keyed dropout does not cover, such as LayerDrop or a router's jitter.
    fits_packs: bool = True  # Every dropout mask is by token.


class Probes:
    """Each `*_objection` says why a fast path is off, or is None. `wire` makes a twin callable across devices."""

    def __init__(self, anatomy: Anatomy, placement: Placement, wire: Callable[[Anatomy], None], move: Move) -> None:
        self._anatomy, self._placement, self._wire, self._move = anatomy, placement, wire, move
        self._devices = placement.devices
        self._padding: dict[str, bool] = {}
        self._packs: dict[int, bool] = {}
        self.may_pad = False  # On the right, with no mask.
        self.may_replay = False
        self.head_form: HeadForm | None = None
        self._woken = woken_weights(anatomy.model)
        with self._twin() as copy, TopK() as among_long:
            before = read_settings(copy.model, ())
            self.structure, long = trace_structure(copy, self._ids(_LONG))
            self.logits_device = long.device
            # Such as a count of calls. They are the forward's own notes, and a change in them is no reason to probe.
            self.written_settings = changed_settings(before, read_settings(copy.model, ()))
        with self._twin() as copy:
            with TopK() as among_short:
                self._expected = (long[0].cpu(), self._direct(copy, input_ids=self._ids(_SHORT))[0].cpu())
            # Sparse attention picks the top tokens, and how it breaks ties depends on how many there are to pick from.
            self._picks_tokens = among_long.sizes != among_short.sizes
            self.stage_objection = next(iter(self.structure.objections), None) or _attempt(self._try_stages, copy)
            self.embeds_objection = self.stage_objection and _attempt(self._try_embeds, copy)
            self.stage_objection = self.embeds_objection or self.stage_objection
            self.sharing_objection = self.stage_objection or _attempt(self._try_sharing, copy)
            self.pack_objection = self.sharing_objection or _attempt(self._try_pack, copy, 0)
            if self.stage_objection is None:
                self.head_form = find_head_form(copy, self.structure.arities, self._devices[-1], move)
        with self._twin() as copy:
            self.no_backward = find_no_backward(copy.model, partial(self._direct, copy, input_ids=self._ids(_SHORT)))
            objects_to = partial(_attempt, self._try_special_ids, copy)
            self.odd_id_fields = set() if self.stage_objection else fields_of_odd_ids(copy, objects_to)
            self.training_objection = None if is_stock(copy.model) else _attempt(self._try_training, copy)
            self.loss_objection = _attempt(self._try_loss, copy)
        self._precise = _precise_probes(anatomy, placement, move) if anatomy.dtype in _TOLERANCE else None
        if self._precise is not None:
            self.stage_objection = self.stage_objection or self._precise.stage_objection
            self.sharing_objection = self.sharing_objection or self._precise.sharing_objection
            self.odd_id_fields |= self._precise.odd_id_fields
            self.may_pad &= self._precise.may_pad
            self.may_replay &= self._precise.may_replay

    def keeps_rows_apart(self, padding: str) -> bool:
        """Whether the model's own forward gives each row's own result, with "no", "right" or "left" padding.

        With "generated", whether its `generate` does, on rows that are padded on the left.
        """
        if self._picks_tokens and padding != "no":
            return False
        if padding not in self._padding:
            with self._twin() as copy:
                self._padding[padding] = _attempt(self._try_padding, copy, padding) is None
        return self._padding[padding] and (self._precise is None or self._precise.keeps_rows_apart(padding))

    def may_pack(self, keys: int) -> bool:
        """Whether packs are exact up to so many keys. A narrow model is asked if there is one, as it shows more."""
        config = self._anatomy.model.config
        if keys not in self._packs:
            with outside_dispatch_modes():  # Such as the caller's count of operations.
                narrow = _narrow_model_packs(_Config(type(config), repr(vars(config)), config), keys)
                is_precise = self._anatomy.dtype not in _TOLERANCE
                self._packs[keys] = is_precise and self.packs(keys) if narrow is None else narrow
        return self._packs[keys]

    def packs(self, keys: int) -> bool:
        with self._twin() as copy:
            return (self.pack_objection or _attempt(self._try_pack, copy, keys)) is None

    def randomness(self) -> Randomness:
        """What the model draws in its present mode."""
        mode = KeyedDropout(DropoutKeys(torch.zeros(1, dtype=torch.long), self._move, tokens=len(_SHORT)))
        with self._twin(keep_mode=True) as copy:
            before = self._generator_states()
            with mode:
                self._direct(copy, input_ids=self._ids(_SHORT))
            has_drawn = not all(map(torch.equal, before, self._generator_states()))
        drops_layers = any(module.training and vars(module).get("layerdrop") for module in copy.model.modules())
        return Randomness(dropout=mode.was_used, other=has_drawn or drops_layers, fits_packs=mode.keys.are_by_token)

    @contextmanager
    def _twin(self, *, keep_mode: bool = False) -> Iterator[Anatomy]:
        with ExitStack() as stack:
            stack.enter_context(outside_transforms())
            stack.enter_context(outside_checkpoint())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for kind in {device.type for device in self._devices} | {"cpu"}:
                indices = [device.index for device in self._devices if device.type == kind != "cpu"]
                stack.enter_context(torch.random.fork_rng(indices, device_type=kind if indices else "cuda"))
                stack.enter_context(torch.autocast(kind, enabled=False))
            model = twin(self._anatomy.model, self._twin_tensor)
            for module in model.modules():
                module.training &= keep_mode
            reset_rope(model)
            copy = replace(self._anatomy, model=model)
            self._wire(copy)
            yield copy

    def _twin_tensor(self, x: Tensor) -> Tensor:
        return self._woken.get(x, x) if isinstance(x, nn.Parameter) else untransformed(x).detach().clone()

    def _generator_states(self) -> list[Tensor]:
        accelerators = (device for device in self._devices if device.type != "cpu")
        return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in accelerators)]

    def _ids(self, *rows: tuple[int, ...]) -> Tensor:
        return torch.tensor(rows, device=self._devices[0]) % self._anatomy.vocab_size

    def _direct(self, copy: Anatomy, **inputs: object) -> Tensor:
        return copy.model(**inputs, **logits_only(copy.model)).logits

    def _shells(self, copy: Anatomy, *, replays: bool = False) -> list[Shell]:
        stages = zip(self._placement.blocks, self._devices, strict=True)
        return [Shell(copy, self.structure.arities, *stage, self._move, replays=replays) for stage in stages]

    def _staged(
        self,
        copy: Anatomy,
        ids: Tensor,
        pasts: list[Past] | None = None,
        shells: list[Shell] | None = None,
        pack_table: Tensor | None = None,
    ) -> Tensor:
        x = copy.module(copy.embedding)(ids)
        for stage, (device, shell) in enumerate(zip(self._devices, shells or self._shells(copy), strict=True)):
            pack = None if pack_table is None else Pack(*self._move(pack_table, device))
            positions = None if pack is None else pack.positions[None, -ids.shape[1] :]
            x = shell(self._move(x, device), pasts[stage] if pasts else None, pack, position_ids=positions)
        assert copy.head is not None
        after_head = Shell.after_blocks(copy, self.structure.arities, self._devices[-1], self._move, after_head=True)
        return after_head(copy.module(copy.head)(x))

    def _agree(self, logits: Tensor, expected: Tensor) -> bool:
        uses_tf32 = self._devices[0].type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        tolerance = _TOLERANCE.get(self._anatomy.dtype, _TF32_TOLERANCE if uses_tf32 else _FP32_TOLERANCE)
        actual, wanted = (x.cpu().float().log_softmax(-1).clamp(min=-1e4) for x in (logits, expected))
        spread = (wanted - wanted.mean(-1, keepdim=True)).norm()
        grid = (
            torch.finfo(self._anatomy.dtype).eps / 2 * expected.float().clamp(min=-1e4).norm()
        )  # GPT-2's lie near -100.
        return actual.shape == wanted.shape and bool((actual - wanted).norm() <= tolerance * spread + grid + 1e-5)

    def _try_stages(self, copy: Anatomy) -> str | None:
        shells = self._shells(copy, replays=True)
        ids = self._ids(_LONG, _SHORT + (8,) * (len(_LONG) - len(_SHORT)))
        logits = self._staged(copy, ids, shells=shells)
        self.may_replay = self._agree(self._staged(copy, ids.flip(0), shells=shells)[1], self._expected[0])
        self.may_pad = not self._picks_tokens and self._agree(logits[1, : len(_SHORT)], self._expected[1])
        return None if self._agree(logits[0], self._expected[0]) else "its stages give other logits than it does whole"

    def _try_embeds(self, copy: Anatomy) -> str | None:
        embeds = copy.module(copy.embedding)(self._ids(_LONG))
        self._direct(copy, inputs_embeds=embeds + 1)  # Some models look each embedding up, and refuse any other.
        logits = self._direct(copy, inputs_embeds=embeds)
        return None if self._agree(logits[0], self._expected[0]) else "it treats ids and their embeddings differently"

    def _try_special_ids(self, copy: Anatomy, special: tuple[int, ...]) -> str | None:
        ids = self._ids(_SHORT[:1] + special + _SHORT[1:])
        logits = self._direct(copy, inputs_embeds=copy.module(copy.embedding)(ids))
        return None if self._agree(logits, self._direct(copy, input_ids=ids)) else "they are more than their embeddings"

    def _try_training(self, copy: Anatomy) -> str | None:
        """Stages run what follows the head in eval mode."""
        copy.model.training = True
        agree = self._agree(self._direct(copy, input_ids=self._ids(_LONG))[0], self._expected[0])
        return None if agree else "the model's forward gives other logits in train mode"

    def _try_loss(self, copy: Anatomy) -> str | None:
        """A loss of the user's own is likeliest to single out the ids that the config names."""
        named = () if is_stock(copy.model) else sorted({0, *(i for ids in special_ids(copy).values() for i in ids)})
        labels = torch.tensor([(*_LABELS, *named)], device=self.logits_device).clamp(max=copy.vocab_size - 1)
        return try_loss(copy.model, self._ids(_LONG + (8,) * len(named)), labels)

    def _try_sharing(self, copy: Anatomy) -> str | None:
        """Three tokens once, then several for two rows, and one alone: models have special code for that."""
        producers = [Past(keep=True) for _ in self._devices]
        start = self._staged(copy, self._ids(_LONG[:_COMMON]), producers)[0]
        shared: list[KeysValues] = [past.take() for past in producers]
        long, short = (
            self._staged(copy, ids, [Past(_COMMON, [keys_values]) for keys_values in shared])[-1]
            for ids in (self._ids((*_LONG[:_COMMON:-1], 8), _LONG[_COMMON:]), self._ids(_SHORT[_COMMON:]))
        )
        agree = self._agree(torch.cat([start, long]), self._expected[0])
        agree = agree and self._agree(short, self._expected[1][_COMMON:])
        return None if agree else "it gives other logits when given the keys and values of earlier tokens"

    def _alone(self, copy: Anatomy, *rows: tuple[int, ...]) -> list[Tensor]:
        """For trials that are made later: by then the weights may have been trained."""
        return [self._direct(copy, input_ids=self._ids(row))[0] for row in rows]

    def _try_pack(self, copy: Anatomy, keys: int) -> str | None:
        """The long row, and the short one from its fork. With `keys`, so many lie before the pack's end.

        Those that are added are hidden from it, and put its slots far from its positions: a model that counts in slots,
        for a window, say, then loses sight of the common tokens.
        """
        if not takes_masks(copy):
            return "this model's attention takes no mask"
        start, ids = _COMMON if keys else 0, _LONG + _SHORT[_COMMON:]
        hidden = max(keys - len(ids), 0)
        pasts = [Past(keep=True) for _ in self._devices]
        if start:
            self._staged(copy, self._ids(ids[:start]), pasts)
            pasts = [Past(start + hidden, [_padded(past.take(), hidden)]) for past in pasts]
        counts = [_COMMON, hidden, len(_LONG) - _COMMON, len(_SHORT) - _COMMON]
        positions = [*range(_COMMON), *[_COMMON] * hidden, *range(_COMMON, len(_LONG)), *range(_COMMON, len(_SHORT))]
        table = torch.from_numpy(np.stack([positions, np.repeat(np.cumsum(counts)[[3, 1, 2, 3]], counts)]))
        logits = self._staged(copy, self._ids(ids[start:]), pasts, pack_table=table)[0]
        long, short = self._alone(copy, _LONG, _SHORT) if keys else self._expected
        agree = self._agree(logits[: -counts[3]], long[start:]) and self._agree(logits[-counts[3] :], short[_COMMON:])
        return None if agree else "this model gives other logits for rows that are laid end to end"

    def _try_padding(self, copy: Anatomy, padding: str) -> str | None:
        pads = (8,) * (len(_LONG) - len(_SHORT))
        if padding == "generated":
            ids = self._ids(pads + _SHORT, _LONG)
            mask = torch.ones_like(ids)
            mask[0, : len(pads)] = 0
            alone = generated_logits(copy.model, ids[:1, len(pads) :], mask[:1, len(pads) :])
            return None if self._agree(generated_logits(copy.model, ids, mask)[0], alone[0]) else "rows differ"
        real = slice(len(pads), None) if padding == "left" else slice(len(_SHORT))
        inputs = {"input_ids": self._ids(pads + _SHORT if padding == "left" else _SHORT + pads, _LONG)}
        if padding != "no":
            mask = inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            mask[0] = 0
            mask[0, real] = 1
            if padding == "left" and "position_ids" in copy.keywords:
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        logits = self._direct(copy, **inputs)
        long, short = self._alone(copy, _LONG, _SHORT)
        agree = self._agree(logits[1], long) and (padding == "no" or self._agree(logits[0, real], short))
        return None if agree else "rows differ"


def _precise_probes(anatomy: Anatomy, placement: Placement, move: Move) -> Probes | None:
    """Half precision can hide a small fault in its rounding, so a narrow fp32 model of the type must pass too."""
    probes = _narrow_probes(anatomy.model.config, placement.blocks, move)
    return probes if probes is not None and probes._anatomy.blocks == anatomy.blocks else None


@dataclass(frozen=True)
class _Config:
    kind: type
    fields: str
    config: PreTrainedConfig = field(compare=False)


@lru_cache(maxsize=256)
def _narrow_model_packs(key: _Config, keys: int) -> bool | None:
    probes = _narrow_probes(key.config, None, Tensor.to)
    return None if probes is None else probes.packs(keys)


def _padded(keys_values: KeysValues, tokens: int) -> KeysValues:
    pad = partial(nn.functional.pad, pad=(0, 0, 0, tokens))
    return {layer: (pad(keys), pad(values)) for layer, (keys, values) in keys_values.items()}


def _narrow_probes(config: PreTrainedConfig, blocks: tuple[range, ...] | None, move: Move) -> Probes | None:
    if config._attn_implementation not in ("eager", "sdpa"):  # The others run only in half precision.
        return None
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            narrow = find_anatomy(narrow_model(config))
    except ValueError:  # The type cannot be shrunk.
        return None
    blocks = blocks or (range(len(narrow.blocks)),)
    return Probes(narrow, Placement((torch.device("cpu"),) * len(blocks), blocks), lambda _: None, move)


def _attempt(probe: Callable[..., str | None], *args: object) -> str | None:
    """An error in a probe is its result, and reaches the user as the reason for the slower path."""
    try:
        return probe(*args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"a trial raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
