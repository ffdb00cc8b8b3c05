"""Split a language model across devices, keep them all busy, and get the unsplit model's results."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardpipe.clients.harness import as_lm_eval
    from shardpipe.engine.fast_paths import DirectPathWarning, FastPaths, SlowPathWarning
    from shardpipe.engine.model import ShardedModel
    from shardpipe.engine.prefix import Prefix
    from shardpipe.engine.readouts.losses import LossOutput
    from shardpipe.engine.runtime.transfer import Transfer, transfer
    from shardpipe.partition.planning.plan import Plan
    from shardpipe.partition.planning.planner import make_plan
    from shardpipe.partition.probing.summary import describe_fast_paths
    from shardpipe.prompts.data.examples import read_examples
    from shardpipe.prompts.search import search_prompt
    from shardpipe.prompts.soft_prompt import SoftPrompt
    from shardpipe.prompts.tuning import tune_prompt

__all__ = [
    "DirectPathWarning",
    "FastPaths",
    "LossOutput",
    "Plan",
    "Prefix",
    "ShardedModel",
    "SlowPathWarning",
    "SoftPrompt",
    "Transfer",
    "as_lm_eval",
    "describe_fast_paths",
    "make_plan",
    "read_examples",
    "search_prompt",
    "transfer",
    "tune_prompt",
]
__version__ = "0.1.0"

# Names load on first use: importing torch takes seconds, and `shardpipe --help` should not.
_HOMES = {
    "DirectPathWarning": "engine.fast_paths",
    "FastPaths": "engine.fast_paths",
    "LossOutput": "engine.readouts.losses",
    "Plan": "partition.planning.plan",
    "Prefix": "engine.prefix",
    "ShardedModel": "engine.model",
    "SlowPathWarning": "engine.fast_paths",
    "SoftPrompt": "prompts.soft_prompt",
    "Transfer": "engine.runtime.transfer",
    "as_lm_eval": "clients.harness",
    "describe_fast_paths": "partition.probing.summary",
    "make_plan": "partition.planning.planner",
    "read_examples": "prompts.data.examples",
    "search_prompt": "prompts.search",
    "transfer": "engine.runtime.transfer",
    "tune_prompt": "prompts.tuning",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardpipe' has no attribute {name!r}")
    return getattr(import_module(f"shardpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
