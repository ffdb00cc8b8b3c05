"""Choosing a call's micro-batches from its shapes and the plan: the fastest layout that is inside every budget."""

import warnings
from dataclasses import replace

import torch

from shardpipe.partition.anatomy import Anatomy
from shardpipe.partition.layout.demand import Demand
from shardpipe.partition.layout.micro_batch import Layout
from shardpipe.partition.planning.candidates import best_layout, fixed_layout
from shardpipe.partition.planning.costs import Costs, Mode
from shardpipe.partition.planning.forecast import Forecast
from shardpipe.partition.planning.plan import Plan, format_bytes

_REMEMBERED_LAYOUTS = 64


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
            if micro_batch_size is None:
                layout = self._choose(demand, recompute, autocast)
            else:
                layout = fixed_layout(demand, micro_batch_size)
            forecast = self._forecast(demand, recompute or layout.recompute, autocast)
            self._layouts[key] = forecast.marked(demand, layout)
        return self._layouts[key]

    def _choose(self, demand: Demand, recompute: bool, autocast: bool) -> Layout:
        forecast = self._forecast(demand, recompute, autocast)
        layout, fits = best_layout(forecast, demand)
        if not fits and demand.backward and not recompute:  # Even one row is too long.
            forecast = self._forecast(demand, True, autocast)
            layout, fits = best_layout(forecast, demand)
            layout = replace(layout, recompute=True)
        if not fits and (excess := forecast.excess_bytes(demand, layout, is_training=False)):
            groups = demand.tree.groups
            held, fewer = (", with its group,", " smaller groups,") if len(set(groups)) < len(groups) else ("", "")
            warnings.warn(
                f"a row of {max(demand.tree.lengths)} tokens{held} is expected to pass the budget of "
                f"{describe_excess(excess)}: use shorter rows,{fewer} or more memory.",
                stacklevel=2,
            )
        return layout

    def _forecast(self, demand: Demand, recompute: bool, autocast: bool) -> Forecast:
        in_train_mode, plan = self._anatomy.model.training, self._plan
        if in_train_mode not in self._costs:
            self._costs[in_train_mode] = Costs(self._anatomy, self._devices, plan.machine)
        costs = self._costs[in_train_mode]
        key = costs, Mode.of(costs, demand, recompute, autocast)
        if key not in self._forecasts:
            self._forecasts[key] = Forecast(*key, plan.placement, plan.budgets, plan.step.optimizer)
        return self._forecasts[key]


def describe_excess(excess: dict[torch.device, int]) -> str:
    return ", ".join(f"{device} by {format_bytes(size)}" for device, size in excess.items())
