"""Tries each fast path on a few tokens, against the model's own forward, before it is trusted.

Probes run on a twin of the model, so they fire no hook, change no mode and leave the generators as they were.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.backends.cuda import flash_sdp_enabled
from transformers import PreTrainedConfig

from shardpipe.compat.copies import twin
from shardpipe.compat.modes import outside_checkpoint, outside_dispatch_modes
from shardpipe.compat.transforms import outside_transforms, untransformed
from shardpipe.compat.vision import forget_images
from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.placement import Placement
from shardpipe.partition.model.rope import reset_rope
from shardpipe.partition.model.stage import Move
from shardpipe.partition.model.stage_cache import Entry, Held, least_width
from shardpipe.partition.model.state import changed_settings, read_settings
from shardpipe.partition.model.tasks import Task
from shardpipe.partition.model.wiring import Wiring
from shardpipe.partition.probing import own_forward
from shardpipe.partition.probing.bench import HALF_TOLERANCE, LONG, PAD, SHORT, Bench
from shardpipe.partition.probing.carried import Watch, find_carried
from shardpipe.partition.probing.decoding import Decoding, find_decoding, try_own_loop
from shardpipe.partition.probing.head_form import HeadForm, find_head_form
from shardpipe.partition.probing.image_trials import ImageFindings, ImageSize, ImageTrial, measure_image
from shardpipe.partition.probing.narrow import narrow_model
from shardpipe.partition.probing.no_backward import find_no_backward
from shardpipe.partition.probing.output_sites import OutputSites, find_output_sites
from shardpipe.partition.probing.own_code import is_stock, woken_weights
from shardpipe.partition.probing.own_loss import own_forward_objection, takes_shifted_labels, try_loss
from shardpipe.partition.probing.own_output import find_output_type
from shardpipe.partition.probing.rounding import kernels_may_use_tf32, steadiest_first_id, torch_uses_tf32
from shardpipe.partition.probing.sharing import picked_tokens, try_in_place, try_pack, try_sharing
from shardpipe.partition.probing.special_ids import fields_of_odd_ids
from shardpipe.partition.probing.structure import trace_structure
from shardpipe.partition.probing.top_k import TopK
from shardpipe.partition.probing.train_mode import TrainMode, try_train_mode

KEEPS_STATE = "this model's layers keep a state that no mask can hide"
_Result = TypeVar("_Result")


class Probes:
    """Each `*_objection` says why a fast path is off, or is None. `wire` makes a twin callable across devices."""

    stage_objection: str | None
    sharing_objection: str | None
    _precise: "Probes | None"

    def __init__(self, anatomy: Anatomy, placement: Placement, wire: Callable[[Anatomy], None], move: Move) -> None:
        self.anatomy, self._placement, self._wire, self._move = anatomy, placement, wire, move
        self._devices = placement.devices
        self._padding: dict[str, bool] = {}
        self._documents: dict[tuple[int, bool], bool] = {}
        self._packs: dict[int, bool] = {}
        self._images: dict[frozenset[str], ImageFindings] = {}
        self._output_sites: dict[str, OutputSites | str] = {}
        self.image_sizes: dict[object, tuple[ImageSize, int]] = {}  # By form, with the patches that were measured.
        self.may_pad = False  # On the right, with no mask.
        self.may_replay = False
        self.head_form: HeadForm | None = None
        self.wiring = Wiring(())
        self.entries: list[list[Entry]] = []  # What each virtual stage's layers leave for later tokens.
        self._woken = woken_weights(anatomy.model)
        self._first_id = 0
        self._choose_precision()
        with self._bench() as bench:
            self.output_type = find_output_type(bench)
            self._first_id = steadiest_first_id(bench)
        with self._bench() as bench, TopK() as among_long:
            before = read_settings(bench.anatomy.model, ())
            self.structure, long = trace_structure(bench.anatomy, bench.ids(LONG))
            self.logits_device = long.device
            # Such as a count of calls. They are the forward's own notes, and a change in them is no reason to probe.
            self.written_settings = changed_settings(before, read_settings(bench.anatomy.model, ()))
        self.wiring = Wiring(self.structure.arities, self.structure.rows_axis)
        with self._bench() as bench:
            with TopK() as among_short:
                self._expected = (long[0].cpu(), bench.alone(SHORT)[0].cpu())
            # Sparse attention picks the top tokens, and how it breaks ties depends on how many there are to pick from.
            self._picks_tokens = among_long.sizes != among_short.sizes
            self._fixed_picks = among_long.sizes & among_short.sizes
            self.prompt_objection = _attempt(self._find_wiring, bench) and _attempt(self._find_wiring, bench, True)
            self._try_fast_paths(replace(bench, wiring=self.wiring))
        with self._bench() as bench:
            model = bench.anatomy.model
            self.no_backward = find_no_backward(model, partial(bench.alone, SHORT))
            objects_to = partial(_attempt, own_forward.try_special_ids, bench)
            self.odd_id_fields = set() if self.stage_objection else fields_of_odd_ids(bench.anatomy, objects_to)
            self.training_objection = None if is_stock(model) else _attempt(own_forward.try_training, bench, long[0])
            self.takes_shifted_labels, self.loss_objection = False, own_forward_objection(model)
            if anatomy.task is Task.LM:
                row = own_forward.labelled_row(bench, self.logits_device)
                self.takes_shifted_labels = takes_shifted_labels(model, *row)
                self.loss_objection = _attempt(try_loss, model, *row, self.takes_shifted_labels)
        if self._precise is not None:
            self.stage_objection = self.stage_objection or self._precise.stage_objection
            self.sharing_objection = self.sharing_objection or self._precise.sharing_objection
            if not self._precise.sharing_objection:
                self.wiring = replace(self.wiring, first_position=self._precise.wiring_for(anatomy).first_position)
            self.odd_id_fields |= self._precise.odd_id_fields
            self.may_pad &= self._precise.may_pad
            self.may_replay &= self._precise.may_replay

    def _choose_precision(self) -> None:
        """Coarse rounding can hide a small fault, so a narrow fp32 model of the type must then pass too.

        Kernels that only may round so are allowed for if that model can vouch for all of this one's code.
        """
        anatomy = self.anatomy
        self._uses_tf32 = torch_uses_tf32(self._devices)
        self._is_coarse = self._uses_tf32 or anatomy.dtype in HALF_TOLERANCE
        may_use_tf32 = kernels_may_use_tf32(anatomy.model, self._devices) and all(
            map(is_stock, anatomy.model.modules())
        )
        self._precise = (
            _precise_probes(anatomy, self._placement, self._move) if self._is_coarse or may_use_tf32 else None
        )
        if may_use_tf32 and self._precise is not None:
            self._uses_tf32 = self._is_coarse = True

    def _try_fast_paths(self, bench: Bench) -> None:
        objections = (self.prompt_objection, *self.structure.objections)
        self.stage_objection = next(filter(None, objections), None) or _attempt(self._try_stages, bench)
        self.sharing_objection = self.stage_objection or _attempt(try_sharing, bench, self._expected, self.entries)
        if self.sharing_objection and not self.stage_objection and "position_ids" in bench.anatomy.keywords:
            for first in (0, bench.anatomy.filler_id + 1):  # RoBERTa and its kin count from past the pad id.
                told = replace(bench, wiring=replace(bench.wiring, first_position=first))
                if _attempt(try_sharing, told, self._expected, self.entries) is None:
                    bench, self.wiring, self.sharing_objection = told, told.wiring, None
                    break
        keeps_state = None if all(each.is_by_token for each in self.held) else KEEPS_STATE
        self.pack_objection = self.sharing_objection or keeps_state or _attempt(try_pack, bench, 0, self._expected)
        if self.stage_objection is None:
            self.head_form = find_head_form(bench.anatomy, self.wiring, self._devices[-1], self._move)

    @property
    def held(self) -> set[Held]:
        return {entry.held for entries in self.entries for entry in entries}

    @property
    def least_width(self) -> int:
        return least_width(self.held)

    @property
    def pick_limit(self) -> int:
        """In longer rows, sparse attention leaves tokens out."""
        return _narrow_model_picks(_Config.of(self.anatomy)) if self._picks_tokens else sys.maxsize

    def wiring_for(self, anatomy: Anatomy) -> Wiring:
        """From a narrow model's probes. Its pad id, from which positions may count, is not the real model's."""
        first = self.wiring.first_position
        return replace(self.wiring, first_position=first and anatomy.filler_id + 1)

    def picked_tokens(self) -> int:
        with self._bench() as bench:
            return 0 if self.sharing_objection else picked_tokens(bench, self._fixed_picks)

    @property
    def in_place_objection(self) -> str | None:
        """The trial is put off for as long as the user has switched the flash kernels off."""
        return self._tried_in_place if flash_sdp_enabled() else "the flash kernels are switched off"

    @cached_property
    def _tried_in_place(self) -> str | None:
        objection = self.sharing_objection or self._tried(try_in_place)
        return objection or (None if self._precise is None else self._precise.in_place_objection)

    @cached_property
    def decoding(self) -> Decoding:
        """The most that steps of `generate` may do. It is tried when the model first generates."""
        precise = Decoding(None, True, True) if self._precise is None else self._precise.decoding
        if objection := self.sharing_objection or self.own_loop_objection or precise.objection:
            return Decoding(objection)
        may_mix = precise.mixes_lengths and self.may_pad and not self._picks_tokens
        may_read_in_place = precise.in_place and self.in_place_objection is None
        return find_decoding(self._tried, may_mix=may_mix, may_read_in_place=may_read_in_place)

    @cached_property
    def own_loop_objection(self) -> str | None:
        """To generating with the model's forward alone."""
        return self._tried(try_own_loop)

    def _tried(self, trial: Callable[..., _Result], *args: object) -> _Result | str:
        """During a call, whose modes, such as a count of operations, must not see it."""
        with outside_dispatch_modes(), self._bench() as bench:
            return _attempt(trial, bench, *args)

    def keeps_rows_apart(self, padding: str) -> bool:
        """Whether the model's own forward gives each row's own result, with "no", "right", "left" or "inner" padding.

        With "generated", whether its `generate` does, on rows that are padded on the left.
        """
        if self._picks_tokens and padding != "no":
            return False
        if padding not in self._padding:
            with self._bench() as bench:
                self._padding[padding] = _attempt(own_forward.try_padding, bench, padding) is None
        return self._padding[padding] and (self._precise is None or self._precise.keeps_rows_apart(padding))

    def keeps_documents_apart(self, rows: int, by_mask: bool = False) -> bool:
        """Whether the model's own forward gives each of a row's documents the result that it has alone."""
        if (rows, by_mask) not in self._documents:
            with self._bench() as bench:
                self._documents[rows, by_mask] = _attempt(own_forward.try_documents, bench, rows, by_mask) is None
        is_precise = self._precise is None or self._precise.keeps_documents_apart(rows, by_mask)
        keeps_state = not {Held.CONVOLVED, Held.RECURRENT}.isdisjoint(self.held)
        return self._documents[rows, by_mask] and is_precise and not keeps_state

    def may_pack(self, keys: int) -> bool:
        """Whether packs are exact up to so many keys. A narrow model is asked if there is one, as it shows more."""
        if keys not in self._packs:
            with outside_dispatch_modes():  # Such as the caller's count of operations.
                narrow = _narrow_model_packs(_Config.of(self.anatomy), keys)
                self._packs[keys] = not self._is_coarse and self.packs(keys) if narrow is None else narrow
        return self._packs[keys]

    def packs(self, keys: int) -> bool:
        with self._bench() as bench:
            return (self.pack_objection or _attempt(try_pack, bench, keys)) is None

    def with_images(self, images: Mapping[str, Tensor], span: Sequence[int], types: Sequence[str]) -> ImageFindings:
        """For calls with these keywords. Without images, it is about the token `types` alone."""
        names = frozenset([*images, *types])
        if names not in self._images:
            found = ImageFindings(self.wiring)
            with outside_dispatch_modes(), self._bench() as bench:
                trial = ImageTrial(bench, images, span, types)
                found.objection = _attempt(trial.try_stages, found)
                found.sharing_objection = found.objection or self.sharing_objection or _attempt(trial.try_sharing)
            self._images[names] = found
        return self._images[names]

    def output_sites(self, backbone: str | None, keywords: Mapping[str, object]) -> OutputSites | str:
        key = repr((backbone, sorted(keywords.items())))
        if key not in self._output_sites:
            self._output_sites[key] = self._tried(find_output_sites, backbone, keywords)
        return self._output_sites[key]

    def measure(self, image: Mapping[str, Tensor]) -> ImageSize | str:
        return self._tried(measure_image, image)

    def train_mode(self) -> TrainMode:
        """With each module in its present mode."""
        with self._bench(keep_mode=True) as bench:
            return try_train_mode(bench, may_pad=self.may_pad)

    @contextmanager
    def _bench(self, *, keep_mode: bool = False) -> Iterator[Bench]:
        with ExitStack() as stack:
            stack.enter_context(outside_transforms())
            stack.enter_context(outside_checkpoint())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for kind in {device.type for device in self._devices} | {"cpu"}:
                indices = [device.index for device in self._devices if device.type == kind != "cpu"]
                stack.enter_context(torch.random.fork_rng(indices, device_type=kind if indices else "cuda"))
                stack.enter_context(torch.autocast(kind, enabled=False))
            model = twin(self.anatomy.model, self._twin_tensor)
            for module in model.modules():
                module.training &= keep_mode
            reset_rope(model)
            forget_images(model.modules())
            copy = replace(self.anatomy, model=model)
            self._wire(copy)
            yield Bench(copy, self.wiring, self._placement, self._move, self._first_id, self._uses_tf32)

    def _twin_tensor(self, x: Tensor) -> Tensor:
        return self._woken.get(x, x) if isinstance(x, nn.Parameter) else untransformed(x).detach().clone()

    def _find_wiring(self, bench: Bench, needs_ids: bool = False) -> str | None:
        """Whether the model can be given soft tokens in this way. Some look each embedding up, and refuse any other."""
        bench = replace(bench, wiring=replace(bench.wiring, needs_ids=needs_ids))
        ids, other_ids, one, other = bench.ids(LONG), bench.ids(LONG[::-1]), Watch(bench.anatomy), Watch(bench.anatomy)
        moved = other.run(partial(bench.soft, other_ids, bench.embed(other_ids).roll(1, -1)))
        embeds = bench.embed(ids).clone()
        if not bench.agree(one.run(partial(bench.soft, ids, embeds))[0], self._expected[0]):
            return "it treats ids and their embeddings differently"
        if needs_ids and torch.equal(moved, bench.whole(input_ids=other_ids)):
            return "it does not use its table of embeddings"
        self.wiring = replace(bench.wiring, carried=find_carried(one, other, ids), writes_embeds=embeds._version > 0)
        return None

    def _try_stages(self, bench: Bench) -> str | None:
        replays = not self.wiring.carried and not self.wiring.needs_ids
        stage_models, ids = bench.stage_models(replays=replays), bench.ids(LONG, SHORT + PAD * (len(LONG) - len(SHORT)))
        logits = bench.staged(ids, stage_models=stage_models)
        self.may_replay = replays and bench.agree(
            bench.staged(ids.flip(0), stage_models=stage_models)[1], self._expected[0]
        )
        self.may_pad = bench.agree(logits[1, : len(SHORT)], self._expected[1])
        return None if bench.agree(logits[0], self._expected[0]) else "its stages give other logits than it does whole"


def _precise_probes(anatomy: Anatomy, placement: Placement, move: Move) -> Probes | None:
    probes = narrow_probes(anatomy.model.config, anatomy.task, placement.blocks, move)
    return probes if probes is not None and probes.anatomy.blocks == anatomy.blocks else None


@dataclass(frozen=True)
class _Config:
    kind: type
    fields: str
    task: Task
    config: PreTrainedConfig = field(compare=False)

    @classmethod
    def of(cls, anatomy: Anatomy) -> "_Config":
        config = anatomy.model.config
        return cls(type(config), repr(vars(config)), anatomy.task, config)


@lru_cache(maxsize=256)
def _narrow_model_packs(key: _Config, keys: int) -> bool | None:
    probes = narrow_probes(key.config, key.task, None, Tensor.to)
    return None if probes is None else probes.packs(keys)


@lru_cache(maxsize=256)
def _narrow_model_picks(key: _Config) -> int:
    with outside_dispatch_modes():
        probes = narrow_probes(key.config, key.task, None, Tensor.to)
        return 0 if probes is None else probes.picked_tokens()


def narrow_probes(
    config: PreTrainedConfig, task: Task, blocks: tuple[Sequence[int], ...] | None, move: Move
) -> Probes | None:
    if config._attn_implementation not in ("eager", "sdpa"):  # The others run only in half precision.
        return None
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            narrow = find_anatomy(narrow_model(config, task=task))
    except ValueError:  # The type cannot be shrunk.
        return None
    blocks = blocks or (range(len(narrow.blocks)),)
    return Probes(narrow, Placement((torch.device("cpu"),) * len(blocks), blocks), lambda _: None, move)


def _attempt(probe: Callable[..., _Result], *args: object) -> _Result | str:
    """An error in a probe is its result, and reaches the user as the reason for the slower path."""
    try:
        return probe(*args)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"a trial raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
