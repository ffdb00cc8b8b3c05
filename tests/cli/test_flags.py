import inspect

import pytest

import shardpipe
from shardpipe.cli import main

MODEL = "--stages --dtype --max-memory --micro-batch-size --virtual-stages --recompute --quantize --offload"
DATA = "--data --eval --text-column --target-column --template --labels --no-header --delimiter --encoding"
DATA += " --header-line --quotes"
RUN = f"{MODEL} {DATA} --out --overwrite --seed --init-text --chat --eos --dp --prompt-length --steps --batch-size"
RUN += " --system --prompt-at"
FLAGS = {
    "plan": f"model {MODEL} --batch-size --seq-len --prompt-length --trainable --optimizer --json --save"
    " --prefix-len --group-size --new-tokens --vision",
    "tune": f"model {RUN} --lr --checkpoint-every --resume",
    "search": f"model {RUN} --candidates --top-k --set-aside",
    "generate": f"model text {MODEL} --prompt --max-new-tokens --chat --system --template",
}


def test_the_commands_and_their_flags_stay():
    flags = {name: {param.opts[0] for param in command.params} for name, command in main.commands.items()}
    assert flags == {name: set(words.split()) for name, words in FLAGS.items()}


@pytest.mark.parametrize("name", ["tune", "search"])
def test_a_function_has_its_commands_names_and_defaults(name):
    flags = main.commands[name].make_context(name, []).params
    parameters = inspect.signature(getattr(shardpipe, f"{name}_prompt")).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and not p.name.startswith("on_")}
    assert defaults == {key: flags[key] for key in defaults}
