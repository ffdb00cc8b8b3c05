"""Calls on hand-built stages: any modules, chained, with rows on axis 0."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn

from shardpipe.compat.modes import active_checkpoint
from shardpipe.compat.transforms import active_transform
from shardpipe.engine.call import Options, loss_output
from shardpipe.engine.fast_paths import DirectPathWarning, FastPaths
from shardpipe.engine.joiner import Losses, LossOutput, Value, call_loss_fn, rows_by_group, whole_groups
from shardpipe.engine.observers.capture import check_captures
from shardpipe.engine.run import Runner, Turn
from shardpipe.engine.runtime.block_wrapper import BlockWrapper, moved
from shardpipe.engine.runtime.clipping import gradient_norms
from shardpipe.engine.runtime.executor import Roots
from shardpipe.engine.runtime.frames import Call, Frame, upload
from shardpipe.engine.runtime.gradients import Gradients, together
from shardpipe.engine.runtime.report import Decision
from shardpipe.engine.runtime.ties import Ties
from shardpipe.engine.runtime.transfer import arrive, check_routes, move_weight
from shardpipe.partition.layout.micro_batch import Layout, MicroBatch
from shardpipe.partition.model.placement import Device, as_device, check_present, place
from shardpipe.partition.model.state import ModelState

ChainStages = Sequence[tuple[Device, nn.Module]]
_MICRO_BATCHES_A_STAGE = 4  # Nothing is known of these modules' costs. This keeps the stages at least 80% busy.


def is_chain(stages: object) -> TypeGuard[ChainStages]:
    given = list(stages) if isinstance(stages, Collection) else []
    is_pair = [isinstance(each, tuple | list) and len(each) == 2 for each in given]
    return bool(given) and all(is_pair) and all(isinstance(module, nn.Module) for _, module in given)


class ChainRunner(Runner):
    def __init__(self, stages: ChainStages, fast_paths: FastPaths) -> None:
        self.stages: dict[int, nn.Module] = {i: module for i, (_, module) in enumerate(stages)}
        if len(set(self.stages.values())) < len(stages):
            raise ValueError("one module is given as two stages: wrap each use in its own `nn.Sequential`.")
        super().__init__(nn.Sequential(*self.stages.values()), [as_device(device) for device, _ in stages], fast_paths)
        check_present(self.devices)
        check_routes(self.devices)
        self._assemble()

    def _assemble(self) -> None:
        parts = [(module, i, self.devices[i]) for i, module in self.stages.items()]
        with torch.inference_mode(False):
            place([(module, device) for module, _, device in parts], move_weight)
            self.ties = Ties(parts)
        for module, stage, device in parts:
            BlockWrapper(module, stage, device, self.ties, self.controls)
        self.state = ModelState(self.model)

    def stage_of(self, name: str) -> int | None:
        return int(name.partition(".")[0])

    def gradient_norms(self, order: float) -> list[Tensor]:
        return gradient_norms(self.model.parameters(), order, self.devices[0])

    def forward(self, inputs: dict[str, object], options: Options) -> Value:
        with self.calling() as turn, self._job(inputs, options, turn, None) as (job, device):
            self._run(job, turn.is_nested)
            joined = tuple(arrive(torch.cat(parts), device) for parts in zip(*job.outputs, strict=True))
            return joined if job.is_tuple[-1] else joined[0]

    def losses(self, inputs: dict[str, object], options: Options, *, backward: bool) -> LossOutput:
        if options.loss_fn is None:
            raise ValueError("hand-built stages have no built-in loss: pass a `loss_fn`.")
        with (
            self.calling() as turn,
            self.all_or_nothing(turn.is_nested) if backward else nullcontext() as gradients,
            torch.set_grad_enabled(backward),
            self._job(inputs, options, turn, gradients) as (job, device),
        ):
            check_captures(turn.observers, frees_graph=True)
            counts = options.counts(job.rows, None)
            divisor = options.divisor(counts)
            job.loss_gradient = options.loss_gradient(divisor, self.devices[-1], torch.float64) if backward else None
            self._run(job, turn.is_nested)
            return loss_output(job.losses.whole(), counts, divisor, device)

    @contextmanager
    def _job(
        self, inputs: dict[str, object], options: Options, turn: Turn, gradients: Gradients | None
    ) -> Iterator[tuple["_ChainJob", torch.device]]:
        x, is_nested = inputs.pop("input_ids"), turn.is_nested
        for name in (name for name, value in inputs.items() if isinstance(value, Tensor) or value):
            raise TypeError(f"hand-built stages take one tensor or tuple of tensors, and no `{name}`.")
        tensors = _as_tuple(x, "the input", None)
        if not is_nested and not self.state.is_current():
            earlier, self.state = self.state, ModelState(self.model)
            if self.state.structure != earlier.structure:
                self._assemble()
        seen, rows = self.state, len(tensors[0])
        if transform := _needs_callers_thread(gradients):
            self.warn_once(f"this call runs as one micro-batch, because {transform} is active.", DirectPathWarning)
        size = rows if is_nested or transform else self._micro_batch_size(rows, options)
        layout = _layout(rows, size, options.group_numbers(rows))
        self.report(Decision("hand-built stages", layout))
        device = self.output_device(options.output_device, tensors[0])
        # Any module in train mode may call dropout, so seeds are drawn, and put back if none did.
        before, seeds, after = (
            torch.get_rng_state(),
            options.seeds(rows, any(module.training for module in seen.modules)),
            torch.get_rng_state(),
        )
        with ExitStack() as stack:
            taps = stack.enter_context(self.taps(self.ties, rows, device, turn.observers))
            tied_weights = stack.enter_context(self.ties.for_call(self.stages, gradients))
            call = Call(self.ties, tied_weights, self.controls.recompute, seeds, taps=taps, has_user_code=True)
            job = _ChainJob(
                self.stages, self.devices, call, layout, x if isinstance(x, Tensor) else tensors, options, gradients
            )
            yield job, device
        if not any(keys and keys.draws for keys in job.keys) and torch.get_rng_state().equal(after):
            torch.set_rng_state(before)

    def _micro_batch_size(self, rows: int, options: Options) -> int:
        seen = self.state
        reason = f"{seen.row_statistic} mixes rows" if seen.row_statistic else "a module has a plain hook"
        if seen.library_hook or ((seen.row_statistic or seen.plain_hooked) and not options.sets_micro_batch_size):
            self.warn_once(f"this call runs as one micro-batch, because {reason}.", DirectPathWarning)
            return rows
        return options.micro_batch_size or -(-rows // (_MICRO_BATCHES_A_STAGE * len(self.devices)))

    def _run(self, job: "_ChainJob", is_nested: bool) -> None:
        if not is_nested and _needs_callers_thread(job.gradients) is None:
            self.execute(job)
            return
        outputs: tuple[Tensor, ...] = ()
        for stage, device in enumerate(self.devices):
            outputs = job.forward(stage, 0, moved(outputs, device))
        job.finish(len(self.devices) - 1, 0, outputs)


def _needs_callers_thread(gradients: Gradients | None) -> str | None:
    return active_transform() or (active_checkpoint() if gradients is None else None)


class _ChainJob:
    def __init__(
        self,
        stages: dict[int, nn.Module],
        devices: Sequence[torch.device],
        call: Call,
        layout: Layout,
        x: Value,
        options: Options,
        gradients: Gradients | None,
    ) -> None:
        self.call, self.layout, self.gradients, self.virtual_stage_count = call, layout, gradients, len(stages)
        self._stages, self._devices, self._loss_fn = stages, devices, options.loss_fn
        self.is_tuple = [isinstance(x, tuple)] * (len(stages) + 1)  # Before each stage, and after the last.
        self._inputs = []
        for whole in x if isinstance(x, tuple) else (x,):
            order = np.concatenate([each.leaves for each in layout.micro_batches])
            ordered = whole if (np.diff(order) > 0).all() else whole[upload(order, whole.device)]
            parts = ordered.split([len(each.leaves) for each in layout.micro_batches])
            self._inputs.append([part if gradients is None else gradients.proxy(part, part) for part in parts])
        self.rows = sum(len(each.leaves) for each in layout.micro_batches)
        # One count of dropout calls runs through all stages, so masks do not depend on where the cuts are.
        self.keys = [call.dropout_keys(np.array(each.leaves)) for each in layout.micro_batches]
        self.outputs: list[tuple[Tensor, ...]] = []
        self.losses = Losses((self.rows,), devices[-1])
        self.loss_gradient: Tensor | None = None

    def forward(self, stage: int, index: int, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows = np.array(self.layout.micro_batches[index].leaves)
        if stage == 0:  # Copies, since a module may change its input in place.
            inputs = tuple(arrive(parts[index], self._devices[0]).clone() for parts in self._inputs)
        with Frame(self.call, stage, rows, dropout=self.keys[index]).entered():
            output = self._stages[stage](inputs if self.is_tuple[stage] else inputs[0])
        self.is_tuple[stage + 1] = isinstance(output, tuple)
        outputs = _as_tuple(output, f"the output of stage {stage}", len(rows))
        return together(*outputs) if self.gradients is None else outputs

    def finish(self, stage: int, index: int, outputs: tuple[Tensor, ...]) -> Roots:
        if self._loss_fn is None:
            self.outputs.append(outputs)
            return []
        rows = np.array(self.layout.micro_batches[index].leaves)
        losses = call_loss_fn(self._loss_fn, outputs if self.is_tuple[-1] else outputs[0], rows, self._devices[-1])
        self.losses.add(rows, losses.detach())
        return [] if self.loss_gradient is None else [(losses.sum(), self.loss_gradient.to(losses.dtype))]

    def release(self, stage: int, index: int) -> Roots:
        return []  # No micro-batch reads another.


def _layout(rows: int, size: int, groups: np.ndarray | None) -> Layout:
    """Each row is a leaf. A group stays in one micro-batch, even if that makes it larger than `size`."""
    stacks = whole_groups(rows_by_group(np.arange(rows) if groups is None else groups), size)
    return Layout(tuple(MicroBatch(tuple(stack), 0, 1, (len(stack), 1)) for stack in stacks))


def _as_tuple(value: object, what: str, rows: int | None) -> tuple[Tensor, ...]:
    tensors = value if isinstance(value, tuple) else (value,)
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"{what} is {type(value).__name__}, but must be a tensor or a tuple of tensors.")
    sizes = {len(x) if x.ndim else 0 for x in tensors}
    if 0 in sizes or len(sizes | ({rows} if rows else set())) > 1:
        shapes = ", ".join(str(tuple(x.shape)) for x in tensors)
        raise ValueError(f"{what} has shape {shapes}: every tensor must have the same rows on axis 0.")
    return tensors
