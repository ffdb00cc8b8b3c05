"""Choosing a call's micro-batches from its shapes and the plan: the fastest layout that is inside every budget."""

import warnings
from dataclasses import replace

import torch

from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.layout.tree import Tree
from shardpipe.partition.model.anatomy import Anatomy
from shardpipe.partition.planning.budgets import default_budget
from shardpipe.partition.planning.candidates import best_layout, fixed_layout, layouts
from shardpipe.partition.planning.costs import Costs, Mode
from shardpipe.partition.planning.forecast import Forecast, Store
from shardpipe.partition.planning.plan import Plan
from shardpipe.partition.planning.units import format_bytes
from shardpipe.partition.planning.waves import activation_policies, in_one_wave, in_waves
from shardpipe.partition.weights.offloaded import HOST

_REMEMBERED_LAYOUTS = 64
_LEAST_GAIN_IN_FLIGHT = 1.1  # The forecast does not count the waking of threads at each step.


class Sizer:
    """Holds for as long as the model's modules, dtype and `requires_grad` flags stay as they are."""

    def __init__(self, anatomy: Anatomy, plan: Plan) -> None:
        self._anatomy, self._plan = anatomy, plan
        self._devices = plan.placement.devices
        self._costs = {anatomy.model.training: Costs(anatomy, self._devices, plan.machine)}  # Dropout takes memory.
        self._forecasts: dict[tuple[Costs, Mode], Forecast] = {}
        self._layouts: dict[tuple[Demand, int | None, bool, bool, bool], Layout] = {}

    def layout(self, demand: Demand, *, micro_batch_size: int | None, recompute: bool) -> Layout:
        is_cast = any(torch.is_autocast_enabled(kind) for kind in {device.type for device in self._devices})
        key = demand, micro_batch_size, recompute, is_cast, self._anatomy.model.training
        if key not in self._layouts:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            autocast = is_cast and self._anatomy.dtype == torch.float32
            if self._plan.offload is not None:
                layout = self._choose_offloaded(demand, micro_batch_size, recompute, autocast)
            elif micro_batch_size is None:
                layout = self._choose(demand, recompute, autocast)
            else:
                layout = fixed_layout(demand, micro_batch_size)
            forecast = self._forecast(demand, recompute or layout.recompute, autocast)
            self._layouts[key] = forecast.marked(demand, layout)
        return self._layouts[key]

    def groups_in_flight(self, lines: Tree, steps: int) -> int:
        """Into how many micro-batches to divide the lines for a step of `generate`, so that stages overlap.

        Each reads the weights again, so that pays only for many lines. CPU stages that take turns each have all cores.
        """
        if self._plan.offload is not None or all(device.type == "cpu" for device in self._devices):
            return 1
        demand, count = Demand(lines, backward=False, in_place=True), len(lines)
        counts = [n for n in (1, 2, 4, 8, 16) if n <= min(count, 2 * len(self._devices))]
        keys = (lines.tokens / count + steps / 2) + 1
        seconds = self._forecast(demand, False, False).estimate(demand, [(n, count / n, 1, keys, 1) for n in counts])
        return counts[int((seconds <= seconds.min() * _LEAST_GAIN_IN_FLIGHT).argmax())]

    def _choose(self, demand: Demand, recompute: bool, autocast: bool) -> Layout:
        forecast = self._forecast(demand, recompute, autocast)
        layout, fits = best_layout(forecast, demand)
        if not fits and demand.backward and not recompute:  # Even one row is too long.
            forecast = self._forecast(demand, True, autocast)
            layout, fits = best_layout(forecast, demand)
            layout = replace(layout, recompute=True)
        if not fits:
            _warn_of_excess(forecast, demand, layout)
        return layout

    def _choose_offloaded(self, demand: Demand, rows: int | None, recompute: bool, autocast: bool) -> Layout:
        """The fastest layout that runs in one wave, if there is one."""
        policies = activation_policies(demand, recompute, any(device != HOST for device in self._devices))
        forecasts = {policy: self._forecast(demand, policy.recompute, autocast) for policy in policies}
        found = ((each, in_one_wave(each, demand, policy, rows)) for policy, each in forecasts.items())
        timed = [(each.outcome(demand, layout).seconds, layout) for each, layout in found if layout]
        policy = policies[-1]
        if timed:
            layout = min(timed, key=lambda each: each[0])[1]
        elif demand.keeps_graph:  # It holds every activation, however the rows are grouped.
            layout = fixed_layout(demand, rows) if rows else next(layouts(forecasts[policy], demand))
            layout = replace(layout, parks=policy.parks)
            if excess := forecasts[policy].excess_bytes(demand, layout, is_training=False):
                warnings.warn(
                    f"the graph of this call is expected to pass the budget of {describe_excess(excess)}: use "
                    f"`forward_backward`, or {'fewer rows' if recompute else 'set `recompute=True`'}.",
                    stacklevel=2,
                )
        else:
            layout, fits = in_waves(forecasts[policy], demand, policy, rows)
            if not fits:
                _warn_of_excess(forecasts[policy], demand, layout)
        return replace(layout, recompute=layout.recompute and not recompute)

    def _forecast(self, demand: Demand, recompute: bool, autocast: bool) -> Forecast:
        in_train_mode, plan = self._anatomy.model.training, self._plan
        if in_train_mode not in self._costs:
            self._costs[in_train_mode] = Costs(self._anatomy, self._devices, plan.machine)
        costs = self._costs[in_train_mode]
        key = costs, Mode.of(costs, demand, recompute, autocast)
        if key not in self._forecasts:
            store = Store(plan.offload, plan.host_budget_bytes or default_budget(HOST)) if plan.offload else None
            self._forecasts[key] = Forecast(*key, plan.placement, plan.budgets, plan.step.optimizer, store)
        return self._forecasts[key]


def _warn_of_excess(forecast: Forecast, demand: Demand, layout: Layout) -> None:
    if excess := forecast.excess_bytes(demand, layout, is_training=False):
        groups = demand.tree.groups
        held, fewer = (", with its group,", " smaller groups,") if len(set(groups)) < len(groups) else ("", "")
        fewer += " fewer rows," * bool(demand.input_bytes + demand.input_gradient_bytes)  # They are held for all rows.
        warnings.warn(
            f"a row of {max(demand.tree.lengths)} tokens{held} is expected to pass the budget of "
            f"{describe_excess(excess)}: use shorter rows,{fewer} or more memory.",
            stacklevel=2,
        )


def describe_excess(excess: dict[torch.device, int]) -> str:
    return ", ".join(f"{device} by {format_bytes(size)}" for device, size in excess.items())
