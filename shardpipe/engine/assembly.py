"""A language model placed on its devices, made callable across them, and probed."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.compat.pretrained import is_eager
from shardpipe.engine.inputs.batch import Batch
from shardpipe.engine.observers.controls import Controls
from shardpipe.engine.runtime.block_wrapper import BlockWrapper
from shardpipe.engine.runtime.frames import Frame
from shardpipe.engine.runtime.prefetcher import Prefetchers
from shardpipe.engine.runtime.quantized import refuse_backward
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive, check_routes, move_weight
from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.in_place import InPlace
from shardpipe.partition.model.placement import Placement, place
from shardpipe.partition.model.sites import Site
from shardpipe.partition.model.stage import StageModel
from shardpipe.partition.model.stage_cache import Held, StageCache, State
from shardpipe.partition.model.state import Settings, changed_settings, read_settings
from shardpipe.partition.model.wiring import Wiring
from shardpipe.partition.probing.head_form import find_head_form
from shardpipe.partition.probing.narrow import NoNarrowModel, narrow_model
from shardpipe.partition.probing.no_backward import find_no_backward
from shardpipe.partition.probing.own_code import is_stock
from shardpipe.partition.probing.own_loss import has_own_loss_function
from shardpipe.partition.probing.own_output import OwnPooling
from shardpipe.partition.probing.probes import Probes
from shardpipe.partition.probing.special_ids import special_ids
from shardpipe.partition.probing.train_mode import TrainMode

_RANDOM_SETTINGS = ("drop", "jitter", "noise")
_MOST_PROBED_BYTES = 2**30  # Of offloaded weights. The probes make some thirty forwards.
_MOST_FINDINGS = 8  # Enough for a loop that goes through a few adapters, each on and off.


@dataclass
class _Findings:
    """What holds for the model while it has these settings."""

    settings: Settings
    anatomy: Anatomy
    probes: Probes
    home: torch.device | None
    train_mode: dict[tuple[object, ...], TrainMode] = field(default_factory=dict)


class Assembly:
    """Valid until the model's modules or weights are replaced."""

    has_whole_model = True

    def __init__(
        self, model: nn.Module, anatomy: Anatomy, placement: Placement, prefetchers: Prefetchers, controls: Controls
    ) -> None:
        self.anatomy, self.placement = anatomy, placement
        # What a PEFT wrapper puts before the names of the transformers model's modules.
        self.prefix = next(name and f"{name}." for name, module in model.named_modules() if module is anatomy.model)
        self.devices = placement.devices
        self.last_stage = len(self.devices) - 1
        self.stage_of_parts = placement.stage_of_parts(anatomy)
        self._prefetchers, self._controls = prefetchers, controls
        prefetchers.settle(anatomy)
        self.ties = self._place(model)
        self._findings: list[_Findings] = []  # The last is in use.
        self._use(self._find(read_settings(anatomy.model, anatomy.blocks)))

    def follow(self, settings: Settings) -> set[str]:
        """Use probes that were made with the model's present settings. Returns the changes that needed new ones."""
        changes = []
        for found in reversed(self._findings):
            changes.append(changed_settings(found.settings, settings) - found.probes.written_settings)
            if not changes[-1]:
                if found is not self._findings[-1]:
                    self._use(found)
                return set()
        self.anatomy = find_anatomy(self.anatomy.model)
        self._use(self._find(settings))
        return changes[0]

    def _find(self, settings: Settings) -> _Findings:
        with self._prefetchers.opened():
            probes, home = self._probe()
            _ = probes.in_place_objection  # Tried now, so that the first call is like any other.
        return _Findings(settings, self.anatomy, probes, home)

    def _use(self, found: _Findings) -> None:
        self._findings = [*(each for each in self._findings if each is not found), found][-_MOST_FINDINGS:]
        self.anatomy, self.probes, model = found.anatomy, found.probes, found.anatomy.model
        _wire(self.placement, self.ties, self._prefetchers, found.home, self._controls, self.anatomy)
        refuse_backward(model, self.probes.no_backward)
        self._rates = [(vars(module), name) for module in model.modules() for name in random_settings(module)]
        own_function = "it has its own `loss_function`" if has_own_loss_function(model, self.anatomy.task) else None
        self.loss_objection = own_function or self.probes.loss_objection
        named = special_ids(self.anatomy)
        self.odd_ids = np.array([i for name in self.probes.odd_id_fields for i in named.get(name, ())], dtype=np.int64)

    def _place(self, model: nn.Module) -> Ties:
        check_routes(self.devices)
        return _placed(model, self.anatomy, self.placement)

    def _probe(self) -> tuple[Probes, torch.device | None]:
        """Each trial would load every offloaded block, so a large offloaded model's code is tried on a narrow one."""
        anatomy = self.anatomy
        is_plain = not anatomy.towers and all(map(is_stock, anatomy.model.modules()))
        if self._prefetchers.offloaded_bytes > _MOST_PROBED_BYTES and is_plain:
            with suppress(NoNarrowModel):
                return self._probe_narrow()
        return _probed(anatomy, self.placement, self.ties, self._prefetchers)

    def _probe_narrow(self) -> tuple[Probes, torch.device | None]:
        narrow = find_anatomy(narrow_model(self.anatomy.model.config, self.anatomy.dtype, self.anatomy.task))
        placement = self.placement.by_virtual_stage
        probes, home = _probed(narrow, placement, _placed(narrow.model, narrow, placement), Prefetchers(placement, ()))
        probes.wiring = probes.wiring_for(self.anatomy)
        if probes.stage_objection is None:
            probes.head_form = find_head_form(self.anatomy, probes.wiring, self.devices[-1], arrive)
        probes.no_backward = find_no_backward(self.anatomy.model, None)
        return probes, home

    def own_site(self, site: Site) -> Site:
        """Named as under the transformers model."""
        return site._replace(module=site.module.removeprefix(self.prefix))

    @property
    def device_map(self) -> dict[str, int | str | torch.device]:
        """As accelerate writes one, with a number for a GPU. To PEFT the string "cpu" would mean offloaded."""
        devices = {name: self.devices[stage] for name, stage in self.stage_of_parts.items()}
        spelt = {name: d.index if d.type == "cuda" else d if d.type == "cpu" else str(d) for name, d in devices.items()}
        # Spelt in a second way: unless `Trainer` counts two values, it wraps the model in `DataParallel`.
        return spelt | {self.anatomy.embedding: self.devices[0]}

    def train_mode(self, training: list[bool]) -> TrainMode:
        if not any(training):
            return TrainMode()
        key = (*training, *(state[name] for state, name in self._rates))
        found = self._findings[-1]
        if key not in found.train_mode:
            found.train_mode = {key: self._probe_train_mode()}
        return found.train_mode[key]

    def _probe_train_mode(self) -> TrainMode:
        if self.probes.anatomy.model is self.anatomy.model:
            return self.probes.train_mode()
        real = dict(self.anatomy.model.named_modules())
        for name, module in self.probes.anatomy.model.named_modules():
            if name in real:
                module.training = real[name].training
                vars(module).update({setting: vars(real[name])[setting] for setting in random_settings(real[name])})
        found = self.probes.train_mode()
        has_added = any(isinstance(each, nn.Dropout) and each.training and each.p > 0 for each in real.values())
        return replace(found, dropout=found.dropout or has_added)  # Such as LoRA's, which the narrow model lacks.

    def check_prompt(self, batch: Batch) -> None:
        if self.probes.wiring.needs_ids and batch.prompt is not None and batch.ids is None:
            raise ValueError(
                "this model needs each token's id, so a soft prompt cannot go with `inputs_embeds`: pass `input_ids`."
            )

    def past_objection(self, longest: int) -> str | None:
        """Why rows of up to `longest` positions could not go on from a kept state."""
        probes = self.probes
        if objection := probes.sharing_objection or (not probes.may_pad and "its results change with padding"):
            return f"this model cannot go on from earlier tokens: {objection}"
        limit = min(self.anatomy.rope_limit or longest, probes.pick_limit)
        return (
            f"past {limit} tokens, this model computes a token otherwise in a longer row" if longest > limit else None
        )

    def check_past(self, batch: Batch, local_stages: Collection[int]) -> None:
        if batch.past is None:
            return
        if objection := self.past_objection(batch.longest):
            raise ValueError(f"a prefix cannot be used, because {objection}.")
        if batch.past.needs_gradient and not self.has_whole_model:
            raise ValueError("a prefix cannot be trained across ranks, which each hold a part of it: use one process.")
        stages = zip(self.probes.entries, self.placement.virtual_stages, strict=True)
        needed = (entry for entries, each in stages if each.stage in local_stages for entry in entries)
        for entry in (entry for entry in needed if entry not in batch.past.state and batch.past.length):
            if entry.held is not Held.TAIL:  # There is none if the index has no token left over.
                raise ValueError(
                    f"the prefix has no {entry.held.name.lower()} state for layer {entry.layer}: make it with this "
                    "model's `prefill`. PEFT's prefix tuning works only on models whose layers all are attention."
                )

    def soft_inputs(
        self, frame: Frame, embeds: Tensor, ids: Callable[[], Tensor], has_images: bool
    ) -> tuple[Frame, dict[str, Tensor]]:
        """How the model's own forward is given `embeds`, with the frame in which to call it."""
        if not self.probes.wiring.needs_ids and not has_images:
            return frame, {"inputs_embeds": embeds}
        return replace(frame, given_outputs={self.anatomy.embedding: embeds}), {"input_ids": ids()}

    def stage_model(
        self, virtual_stage: int, wiring: Wiring | None = None, *, replays: bool = False, blocks: range | None = None
    ) -> StageModel:
        """With `blocks`, for only those of the virtual stage's."""
        wiring, (stage, own) = wiring or self.probes.wiring, self.placement.virtual_stages[virtual_stage]
        return StageModel(self.anatomy, wiring, blocks or own, self.devices[stage], arrive, replays=replays)

    def model_after_blocks(self, *, after_head: bool = False) -> Callable[[Tensor], Tensor]:
        stage_model = StageModel.after_blocks(
            self.anatomy, self.probes.wiring, self.devices[-1], arrive, after_head=after_head
        )
        return partial(stage_model, stage_cache=self.stage_cache())

    def stage_cache(
        self,
        length: int = 0,
        earlier: Sequence[State] = (),
        lines: int = 1,
        *,
        keep: bool = False,
        in_place: bool = False,
    ) -> StageCache | None:
        """Even an empty one keeps transformers from looking for packed rows, which syncs with the host."""
        if self.probes.sharing_objection is not None:
            return None
        use = InPlace() if in_place else None
        return StageCache(length, earlier, lines, keep=keep, in_place=use)


def random_settings(module: nn.Module) -> list[str]:
    """The attributes that may hold a rate of dropout or noise."""
    numbers = (name for name, value in vars(module).items() if type(value) in (int, float))
    return [name for name in numbers if name == "p" or any(word in name for word in _RANDOM_SETTINGS)]


def _placed(model: nn.Module, anatomy: Anatomy, placement: Placement) -> Ties:
    devices = placement.devices
    parts = [(anatomy.module(name), i, devices[i]) for name, i in placement.stage_of_parts(anatomy).items()]
    offloaded = [anatomy.module(anatomy.blocks[i]) for i in placement.offloaded]
    place([*((module, device) for module, _, device in parts), (model, devices[0])], move_weight, offloaded)
    return Ties(parts)


def _probed(
    anatomy: Anatomy, placement: Placement, ties: Ties, prefetchers: Prefetchers
) -> tuple[Probes, torch.device | None]:
    """If the model's own code mixes its blocks' outputs with other tensors, they all return to one device."""
    for home in (None, placement.devices[0]):
        try:
            connect = partial(_wire, placement, ties, prefetchers, home, Controls())
            probes = Probes(anatomy, placement.by_virtual_stage, connect, arrive)
        except (torch.OutOfMemoryError, OSError, OwnPooling):
            raise
        except Exception as error:
            if home is not None or len(set(placement.devices)) == 1:
                name = type(anatomy.model).__name__
                raise ValueError(f"{name} cannot be split: its own forward raised {error!r}.") from error
        else:
            break
    return probes, home


def _wire(
    placement: Placement,
    ties: Ties,
    prefetchers: Prefetchers,
    home: torch.device | None,
    controls: Controls,
    anatomy: Anatomy,
) -> None:
    offloaded = {anatomy.blocks[i]: i for i in placement.offloaded}
    for name, stage in placement.stage_of_parts(anatomy).items():
        BlockWrapper(
            anatomy.module(name),
            stage,
            placement.devices[stage],
            ties,
            controls,
            site=name,
            is_block=name in anatomy.blocks,
            home=home,
            may_call_sdpa=name in anatomy.blocks and not is_eager(anatomy.model, anatomy.module(name)),
            has_rope=anatomy.rope_limit is not None,
            prefetcher=prefetchers.of_stages.get(stage),
            offloaded_index=offloaded.get(name),
        )
