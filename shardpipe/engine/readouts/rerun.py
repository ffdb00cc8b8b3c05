"""Running a finished call once more on the direct path, for something that its caller turns out to want."""

import weakref
from dataclasses import replace
from typing import TYPE_CHECKING

from shardpipe.engine.jobs.direct import DirectResult
from shardpipe.engine.observers.observer import Intervention
from shardpipe.engine.runtime.modes import Numerics
from shardpipe.engine.runtime.switches import switches
from shardpipe.engine.work import Prepared
from shardpipe.partition.model.snapshots import versions

if TYPE_CHECKING:
    from shardpipe.engine.local import LocalRunner


class Rerun:
    """Made during the call. It does not keep the model alive."""

    def __init__(self, runner: "LocalRunner", inputs: dict[str, object], prepared: Prepared) -> None:
        self._runner, self._inputs, self._numerics = weakref.ref(runner), inputs, Numerics()
        self._state = self._state_of(runner)
        interventions = [each for each in prepared.observers if isinstance(each, Intervention)]
        self._options = replace(prepared.options, row_seeds=prepared.call.seeds, observers=interventions)

    def run(self, wanted: str, remedy: str, **keywords: object) -> DirectResult:
        runner = self._runner()
        if runner is None or self._state_of(runner) != self._state:
            raise RuntimeError(
                f"{wanted} needs the call to run again, but the model's weights, mode or adapter, or the call's "
                f"inputs, have changed since: {remedy}."
            )
        runner.warn_once(f"a call runs again with its stages in turn, because {wanted} is wanted: {remedy}.")
        with self._numerics.applied():
            return runner.rerun(self._inputs | keywords, self._options)

    def _state_of(self, runner: "LocalRunner") -> list[object]:
        modules = runner.state.modules
        tensors = versions([*self._inputs.values(), *(x for module in modules for x in module._parameters.values())])
        return [switches(modules), [(id(x), version) for x, version in tensors.items()]]
