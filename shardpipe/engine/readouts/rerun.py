"""Running a finished call once more on the direct path, for something that its caller turns out to want."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shardpipe.engine.inputs.token_rows import TokenRows
from shardpipe.engine.observers.intervention import Intervention
from shardpipe.engine.readouts.readout import Readout
from shardpipe.engine.run import Runner
from shardpipe.engine.runtime.frames import LoopRows
from shardpipe.engine.runtime.modes import Numerics
from shardpipe.partition.model.state import read_switches
from shardpipe.partition.model.writes import count_writes

_Result = TypeVar("_Result")


class Rerun:
    """Made during the call. It does not keep the model alive."""

    def __init__(self, runner: Runner[TokenRows], rows: TokenRows) -> None:
        self._runner, self._numerics = weakref.ref(runner), Numerics()
        interventions = [each for each in rows.call.observers if isinstance(each, Intervention)]
        self._call = replace(rows.call, row_seeds=rows.seeds, observers=interventions, is_rerun=True)
        self._state, self.has_interventions = self._state_of(runner), bool(interventions)

    def run(
        self,
        make_readout: Callable[[TokenRows], Readout[_Result]],
        wanted: str,
        remedy: str,
        loop: LoopRows | None = None,
        **keywords: object,
    ) -> _Result:
        runner = self._runner()
        if runner is None or self._state_of(runner) != self._state:
            raise RuntimeError(
                f"{wanted} needs the call to run again, but the model's weights, mode or adapter, or the call's "
                f"inputs, have changed since: {remedy}."
            )
        runner.warn_once(f"a call runs again with its stages in turn, because {wanted} is wanted: {remedy}.")
        with self._numerics.applied():
            return runner.run(replace(self._call, inputs={**self._call.inputs, **keywords}, loop=loop), make_readout)

    def _state_of(self, runner: Runner[TokenRows]) -> list[object]:
        modules = runner.state.modules
        weights = (x for module in modules for x in module._parameters.values())
        return [read_switches(modules), list(count_writes([*self._call.inputs.values(), *weights]).items())]
