"""Choosing the cuts for a step, and saying what to change when none fits."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NotRequired, TypedDict

import torch

from shardpipe.partition.model.anatomy import Anatomy, find_anatomy
from shardpipe.partition.model.placement import Stages, check_present
from shardpipe.partition.model.tasks import AutoClass
from shardpipe.partition.planning.budgets import check_free, check_host, default_budget, read_devices
from shardpipe.partition.planning.forecast import Store
from shardpipe.partition.planning.machine import Gpu, Machine
from shardpipe.partition.planning.offloading import OffloadProblem
from shardpipe.partition.planning.outline import Plannable, outline_of
from shardpipe.partition.planning.plan import OFFLOADS, MaxMemory, Plan, Step, check_count
from shardpipe.partition.planning.problem import LEAST_STEP, Problem
from shardpipe.partition.planning.sizing import describe_excess
from shardpipe.partition.planning.tracing import on_meta
from shardpipe.partition.planning.units import format_bytes
from shardpipe.partition.weights.offloaded import HOST
from shardpipe.partition.weights.outlines import Trainable, Wishes, check_adapter

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers.utils.quantization_config import QuantizationConfigMixin

_MOST_USUAL_ROWS = 4096  # A larger `micro_batch_size` means "the whole batch", and says nothing of its size.
_NOMINAL_LENGTHS = (512, 128, 32)


def make_plan(
    model: Plannable,
    *,
    stages: Stages | Plan | None = None,
    max_memory: MaxMemory | None = None,
    batch_size: int = 8,
    seq_len: int = 512,
    prompt_length: int = 0,
    labels_per_row: int | None = None,
    prefix_len: int = 0,
    group_size: int | None = None,
    new_tokens: int = 0,
    dtype: torch.dtype | str | None = None,
    trainable: Trainable = False,
    optimizer: str | None = "adamw",
    recompute: bool = False,
    micro_batch_size: int | None = None,
    virtual_stages: int | None = None,
    vision: bool = False,
    auto_class: AutoClass | None = None,
    offload: str | None = None,
    quantization_config: "QuantizationConfigMixin | dict[str, object] | None" = None,
    peft_config: "PeftConfig | None" = None,
    **hf_kwargs: object,
) -> Plan:
    """Plan a step. No weight is read, and a model is left as it is.

    With nothing trained and no prompt, the step is the gradient to `inputs_embeds`, or with `new_tokens` it is
    `generate` alone.

    Args:
        model: A model, a PEFT model, a config, a Hub name or a folder.
        stages: A list of devices, a list of (device, blocks) pairs, or a `Plan`. By default the planner chooses.
        max_memory: The budget: one size such as "24GiB", or a dict by device. With it, the devices need not be here.
        batch_size: Rows in a call.
        seq_len: Tokens in a row.
        prompt_length: Tokens in a soft prompt.
        labels_per_row: Labelled tokens in a row, or None for all. Few labels make the head light.
        prefix_len: How many of their first tokens the rows of a group have in common. `seq_len` includes them.
        group_size: Rows in such a group, or None for all.
        new_tokens: How many tokens `generate` adds to each row. With 0, it is not planned for.
        optimizer: Whose state to count for trained weights: "adamw", "adam", "momentum", "sgd" or None.
        dtype: The weights' dtype. By default the model's or the config's.
        trainable: True, or patterns of module names. A PEFT model's adapters count as trained if their flags say so.
        recompute, micro_batch_size, virtual_stages: As for `ShardedModel`.
        vision, auto_class, offload, quantization_config, peft_config: As for `ShardedModel.from_pretrained`.
        **hf_kwargs: For transformers' `from_pretrained`, with a name or a folder.
    """
    optimizer = optimizer and optimizer.lower()
    step = Step(batch_size, seq_len, prompt_length, labels_per_row, optimizer, prefix_len, group_size, new_tokens)
    check_count("micro_batch_size", micro_batch_size, may_be_none=True)
    offload = read_offload(offload, stages)
    check_adapter(peft_config, trainable is not False)
    outline = outline_of(
        model, _as_dtype(dtype), vision, auto_class, hf_kwargs, Wishes(quantization_config, trainable, peft_config)
    )
    anatomy = find_anatomy(outline)
    devices, blocks, budgets, host_budget = read_devices(anatomy, stages, max_memory, offload)
    problem = Problem(anatomy, devices, blocks, budgets, step, recompute, micro_batch_size, Machine.here(devices))
    problem = _interleaving(problem, virtual_stages, stages, offload, may_choose=True)
    problem = _offloading(problem, offload, host_budget or math.inf)  # The plan may be for another host.
    attempts = list(_attempts(problem, may_freeze=False))
    plan = _first_plan(attempts) or _refuse(attempts[-1])
    check_host(offloaded_to_host(plan), host_budget or math.inf)
    return plan


def read_offload(offload: object, stages: Stages | Plan | None) -> str | None:
    """`offload`, checked. If it is None and `stages` is a plan, the plan's."""
    if offload is not None and offload not in OFFLOADS:
        raise ValueError(f'`offload` is {offload!r}, but must be "cpu", "disk" or None.')
    return str(offload) if offload else stages.offload if isinstance(stages, Plan) else None


def offloaded_to_host(plan: Plan, stages: Iterable[int] | None = None) -> int:
    own = plan.stages if stages is None else [plan.stages[i] for i in stages]
    return sum(stage.visiting_bytes for stage in own) * (plan.offload == "cpu")


def _interleaving(
    problem: Problem, asked: int | None, stages: Stages | Plan | None, offload: str | None, *, may_choose: bool
) -> Problem:
    """The planner chooses only for a step that it is told, and only if the user has named no stages."""
    check_count("virtual_stages", asked, may_be_none=True)
    rounds = asked or (stages.virtual_stages if isinstance(stages, Plan) else 1)
    if rounds == 1:
        is_open = may_choose and asked is None and stages is None and offload is None
        return replace(problem, virtual_stages=None if is_open else 1)
    if offload is not None:
        raise ValueError("`offload` deals the blocks out by itself: leave out `virtual_stages`.")
    if len(problem.devices) == 1:
        raise ValueError("one stage has no other to interleave with: leave out `virtual_stages`, or name more devices.")
    fewest = min(map(len, problem.blocks)) if problem.blocks else len(problem.anatomy.blocks) // len(problem.devices)
    if fewest < rounds:
        raise ValueError(
            f"`virtual_stages` is {rounds}, but each needs a block, and a stage has only {fewest}: give at most that."
        )
    return replace(problem, virtual_stages=rounds)


def _offloading(problem: Problem, offload: str | None, host_budget: float) -> Problem:
    return problem if offload is None else OffloadProblem(**vars(problem), store=Store(offload, host_budget))


class Planning(TypedDict):
    """The keywords of `plan_for` that come from a model's constructor."""

    stages: Stages | Plan | None
    max_memory: MaxMemory | None
    step: NotRequired[Step | None]
    recompute: bool
    micro_batch_size: int | None
    offload: NotRequired[str | None]
    virtual_stages: NotRequired[int | None]


def plan_for(
    anatomy: Anatomy,
    *,
    stages: Stages | Plan | None,
    max_memory: MaxMemory | None,
    recompute: bool,
    micro_batch_size: int | None,
    step: Step | None = None,
    offload: str | None = None,
    virtual_stages: int | None = None,
    is_local: bool = True,
    gpus: Mapping[torch.device, Gpu] | None = None,
) -> Plan:
    """The plan of a model that is about to be placed. It is for `step`, or else the largest usual one that fits.

    Devices that are not local have a process each, and are not looked at: `max_memory` and `gpus` describe them.
    """
    name, count = type(anatomy.model).__name__, len(anatomy.blocks)
    if isinstance(stages, Plan) and (stages.model, stages.blocks) != (name, count):
        raise ValueError(
            f"the plan is for a {stages.model} with {stages.blocks} blocks, but this is a {name} with {count}: "
            "make a plan for this model."
        )
    devices, blocks, budgets, host_budget = read_devices(anatomy, stages, max_memory, offload)
    check_present(devices if is_local else ())
    machine = Machine.here(devices) if is_local else Machine(gpus or {}, is_one_process=False)
    problem = Problem(anatomy, devices, blocks, budgets, LEAST_STEP, recompute, micro_batch_size, machine)
    problem = _interleaving(problem, virtual_stages, stages, offload, may_choose=step is not None)
    host_room = min(host_budget or math.inf, default_budget(HOST)) if is_local else math.inf
    problem = _offloading(problem, offload, host_budget or math.inf)
    plan = None
    if isinstance(stages, Plan):
        rows = micro_batch_size or stages.micro_batch_size
        problem = replace(problem, step=stages.step, recompute=recompute or stages.recompute, micro_batch_size=rows)
        plan = stages if problem.is_described_by(stages) else _first_plan(_attempts(problem, may_freeze=True))
    elif step is not None:
        plan = _first_plan(_attempts(problem.with_step(step), may_freeze=True))
    if plan is None and (step is not None or isinstance(stages, Plan)):
        message = "the step that was asked for does not fit, so the plan is for a smaller one: `make_plan` says why."
        warnings.warn(message, stacklevel=2)
    problem = problem if problem.virtual_stages else replace(problem, virtual_stages=1)
    for attempt in () if plan else _usual_steps(problem):
        if plan := attempt.solve(labels_unknown=True):
            break
    plan = plan or _refuse(attempt)
    check_host(offloaded_to_host(plan), host_room)
    if is_local:
        check_free(anatomy, problem.devices, [stage.weight_bytes for stage in plan.stages])
    return plan


def _first_plan(attempts: Iterable[Problem]) -> Plan | None:
    return next(filter(None, (attempt.solve() for attempt in attempts)), None)


def _attempts(problem: Problem, *, may_freeze: bool) -> Iterator[Problem]:
    """For a step that is given. One that generates has a backward only for trained weights, or a prompt if that fits.

    With `may_freeze`, weights may require a gradient just because they were never frozen.
    """
    step = problem.step
    is_trained = bool(problem.costs.weights[1].any())
    if not step.new_tokens or is_trained or step.prompt_length:
        yield problem
    if step.new_tokens and not is_trained:
        cause = "a backward to the prompt would not fit" if step.prompt_length else "nothing is trained"
        yield replace(problem, may_train=False, notes=(f"Planned for `generate` alone: {cause}.",))
    elif step.new_tokens and may_freeze and not isinstance(problem, OffloadProblem):
        notes = ("Planned for `generate` alone: training the weights that require a gradient would not fit.",)
        yield replace(_frozen(problem), may_train=False, notes=notes)


def _frozen(problem: Problem) -> Problem:
    anatomy = problem.anatomy
    return replace(problem, anatomy=replace(anatomy, model=on_meta(anatomy.model).requires_grad_(False)))


def _usual_steps(problem: Problem) -> Iterator[Problem]:
    """The steps to plan for if none is given, from the largest down.

    In a new model every weight requires a gradient, trained or not. So training is assumed only if it fits.
    """
    anatomy, rows = problem.anatomy, min(max(Step.batch_size, problem.micro_batch_size or 0), _MOST_USUAL_ROWS)
    lengths = dict.fromkeys(min(length, anatomy.max_positions or length) for length in _NOMINAL_LENGTHS)
    steps = [*(Step(rows, length) for length in lengths), LEAST_STEP]
    yield from (problem.with_step(step) for step in steps)
    if problem.costs.weights[1].any():
        notes = ("Planned without an optimizer's state, which would not fit.",)
        yield from (problem.with_step(replace(step, optimizer=None), notes) for step in steps)
        if isinstance(problem, OffloadProblem):  # Weights that require a gradient are never offloaded.
            return
        frozen = _frozen(problem)
        notes = ("Planned as frozen: the gradients of the weights that require them would not fit.",)
        yield from (frozen.with_step(step, notes) for step in steps)


def _refuse(problem: Problem) -> Plan:
    step = problem.step
    excess = problem.least_excess()
    changes = next((" and ".join(words) for words, changed in _remedies(problem) if changed.solve()), None)
    new = f" and {step.new_tokens} new ones" if step.new_tokens else ""
    raise ValueError(
        f"a step of {step.batch_size} x {step.seq_len} tokens{new} does not fit: at best it passes the budget of "
        f"{describe_excess(excess)}. It fits with {changes or 'that much more in `max_memory`'}. "
        + _smaller_weights(problem)
    )


def _smaller_weights(problem: Problem) -> str:
    quantize = "quantized (`quantization_config`, or `--quantize nf4`)"
    if not isinstance(problem, OffloadProblem):
        return f'Frozen weights can also be {quantize} or offloaded (`offload="cpu"` or `"disk"`).'
    weights, trained = problem.costs.weights
    if trained[1:-1].sum() > weights[1:-1].sum() / 2:
        return "Weights that require a gradient are never offloaded: freeze them with `model.requires_grad_(False)`."
    return (
        f"Even offloaded, the model needs room for one block ({format_bytes(weights[1:-1].max())}), and for its "
        f"embedding and head ({format_bytes(weights[0] + weights[-1])}). A block takes less if it is {quantize}."
    )


class _Change(TypedDict, total=False):
    """New values for fields of a `Problem`."""

    micro_batch_size: int
    blocks: None
    virtual_stages: int
    recompute: bool
    anatomy: Anatomy


def _remedies(problem: Problem) -> Iterator[tuple[list[str], Problem]]:
    """Each change alone, then more and more of them together, and then further devices."""
    changes: dict[str, _Change] = {}
    if (problem.micro_batch_size or 1) > 1 or (problem.step.new_tokens and problem.micro_batch_size is None):
        changes["micro_batch_size=1"] = {"micro_batch_size": 1}
    if problem.blocks is not None and len(problem.devices) > 1:
        changes["the planner's cuts (name only the devices in `stages`)"] = {"blocks": None}
    if (problem.virtual_stages or 1) > 1:
        changes["virtual_stages=1"] = {"virtual_stages": 1}
    if problem.may_train and not problem.recompute:
        changes["recompute=True"] = {"recompute": True}
    if problem.anatomy.dtype.itemsize > 2:
        halved = replace(problem.anatomy, model=on_meta(problem.anatomy.model, torch.bfloat16))
        changes["dtype=torch.bfloat16"] = {"anatomy": halved}
    yield from (([words], replace(problem, **change)) for words, change in changes.items())
    yield from _with_more_devices([], problem, 1)
    for count, change in enumerate(changes.values(), 1):
        problem = replace(problem, **change)
        if count > 1:
            yield list(changes)[:count], problem
    yield from _with_more_devices(list(changes), problem, 8)


def _with_more_devices(words: list[str], problem: Problem, most: int) -> Iterator[tuple[list[str], Problem]]:
    last = problem.devices[-1]
    first = 1 + max(device.index or 0 for device in problem.devices)
    spare_blocks = len(problem.anatomy.blocks) // (problem.virtual_stages or 1) - len(problem.devices)
    for count in range(1, min(most, spare_blocks) + 1) if last.type != "cpu" else ():
        added = {torch.device(last.type, first + i): problem.budgets[last] for i in range(count)}
        changed = replace(problem, devices=(*problem.devices, *added), budgets=problem.budgets | added, blocks=None)
        yield [*words, f"{count} more device{'s' if count > 1 else ''} like {last}"], changed


def _as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found is None or dtype == "auto":
        return None
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f"`dtype` is {dtype!r}, but must be a floating type, such as torch.bfloat16.")
    return found
