"""The flags that several commands take."""

import codecs
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypedDict, TypeVar, Unpack, cast

import click

from shardpipe.cli.placement import Stages, parse_max_memory, parse_stages
from shardpipe.prompts.layout import PLACES, Place
from shardpipe.prompts.limits import LR_RANGE, MAX_PROMPT_LENGTH, MAX_STEPS

DEFAULT_MODEL = "openai-community/gpt2"
COUNT = click.IntRange(min=1)
PROMPT_LENGTH = click.IntRange(1, MAX_PROMPT_LENGTH)
STEPS = click.IntRange(1, MAX_STEPS)
PATH = click.Path(path_type=Path)

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_Flags = TypeVar("_Flags")
_Value = TypeVar("_Value")


class ModelFlags(TypedDict):
    stages: Stages | None
    dtype: str | None
    max_memory: str | dict[str, str] | None
    micro_batch_size: int | None
    virtual_stages: int | None
    recompute: bool
    quantize: str | None
    offload: str | None


class FileFlags(TypedDict):
    text_column: str
    target_column: str
    template: str
    labels: dict[str, str] | None
    no_header: bool
    header_line: int | None
    quotes: bool | None
    delimiter: str | None
    encoding: str


class RunFlags(ModelFlags, FileFlags):
    """The flags that `tune` and `search` both have."""

    data: Path | None
    eval: Path | None
    out: Path | None
    overwrite: bool
    seed: int
    init_text: str | None
    chat: bool
    system: str | None
    prompt_at: Place
    eos: bool
    dp: int
    prompt_length: int
    steps: int
    batch_size: int


class OptionGroup(Generic[_Flags]):
    """Flags that are added to a command together, and taken out of its keywords together."""

    def __init__(self, *options: click.Option) -> None:
        self._options = options

    def __call__(self, command: click.Command) -> click.Command:
        command.params.extend(self._options)
        return command

    def take(self, flags: Mapping[str, object]) -> _Flags:
        return cast(_Flags, {option.name: flags[option.name] for option in self._options if option.name})


class _OptionSettings(TypedDict, total=False):
    type: click.ParamType
    default: object
    is_flag: bool
    callback: Callable[..., object]
    metavar: str
    help: str


def option(*names: str, **settings: Unpack[_OptionSettings]) -> click.Option:
    return click.Option(names, **settings)


def _parser(parse: Callable[[_Value], object]) -> Callable[[click.Context, click.Parameter, _Value | None], object]:
    return lambda ctx, param, value: None if value is None else parse(value)


@_parser
def unescape(value: str) -> str:
    """A shell passes "\\n" as two characters."""
    if re.search(r"[\ud800-\udfff]", value):  # how Python keeps the bytes of an argument that it cannot decode
        raise click.BadParameter(f"{value!r} has bytes that are not text: set the terminal to UTF-8.")
    return re.sub(r"\\([nt\\])", lambda match: _ESCAPES[match[1]], value)


@_parser
def learning_rate(value: float) -> float:
    if not LR_RANGE[0] <= value <= LR_RANGE[1]:
        raise click.BadParameter(f"{value} is not a positive number from {LR_RANGE[0]:g} to {LR_RANGE[1]:g}.")
    return value


@_parser
def _labels(value: str) -> dict[str, str]:
    pairs = [[side.strip() for side in part.split("=")] for part in value.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise click.BadParameter(f"{value!r} is not like 0=negative,1=positive, with each label once.")
    return dict(pairs)


@_parser
def _delimiter(value: str) -> str:
    value = "\t" if value in ("tab", "\\t") else value
    if len(value) != 1 or value in '"\r\n ':
        raise click.BadParameter(f"{value!r} cannot separate columns: give one character such as ';', or 'tab'.")
    return value


@_parser
def _encoding(value: str) -> str:
    try:
        "a".encode(value)
    except LookupError:
        raise click.BadParameter(f"{value!r} is not a text encoding: try utf-8, cp1252 or utf-16.") from None
    return "utf-8-sig" if codecs.lookup(value).name == "utf-8" else value


model_options = OptionGroup[ModelFlags](
    option(
        "--stages",
        callback=parse_stages,
        metavar="STAGES",
        help="cuda:0,cuda:1, or cuda:0=0-5,cuda:1=6-11 to place blocks by hand, or a saved plan. "
        "By default every accelerator, or two CPU stages.",
    ),
    option(
        "--dtype",
        type=click.Choice([*_DTYPE_NAMES.values(), *_DTYPE_NAMES]),
        callback=_parser(lambda name: _DTYPE_NAMES.get(name, name)),
        metavar="DTYPE",
        help="float32, bfloat16 or float16. By default the checkpoint's.",
    ),
    option(
        "--max-memory",
        callback=parse_max_memory,
        metavar="SIZE",
        help="24GiB for every device, or cuda:0=10GiB,cuda:1=24GiB.",
    ),
    option("--micro-batch-size", type=COUNT, metavar="N", help="Rows per micro-batch. By default the plan chooses."),
    option("--virtual-stages", type=COUNT, metavar="N", help="Interleave so many runs of blocks on each stage."),
    option("--recompute", is_flag=True, help="Trade time for activation memory."),
    option("--quantize", type=click.Choice(["nf4", "int8"]), help="Pack the blocks' weights while they load."),
    option("--offload", type=click.Choice(["cpu", "disk"]), help="Where frozen blocks wait if they do not fit."),
)

file_options = OptionGroup[FileFlags](
    option("--text-column", default="text", metavar="NAME", help="Without a header, its number from 1."),
    option("--target-column", default="target", metavar="NAME", help="Without a header, its number from 1."),
    option("--template", default="{text}", callback=unescape, help='Such as "Review: {text}\\nSentiment:".'),
    option("--labels", callback=_labels, metavar="MAP", help="Words for the labels: 0=negative,1=positive."),
    option("--no-header", is_flag=True, help="The table's first row is an example."),
    option("--header-line", type=COUNT, metavar="N", help="The line of the table's header. Those above are skipped."),
    option("--quotes/--no-quotes", default=None, help="Whether a table's quotes enclose values, or are plain text."),
    option("--delimiter", callback=_delimiter, metavar="CHAR", help="By default tab, comma, semicolon or |."),
    option("--encoding", default="utf-8", callback=_encoding, metavar="NAME", help="Of the data files."),
)

run_options: OptionGroup[object] = OptionGroup(
    option("--data", type=PATH, metavar="FILE", help="JSON(L), Parquet, CSV or TSV. By default a built-in task."),
    option("--eval", type=PATH, metavar="FILE", help="Held-out examples, scored before and after."),
    option("--out", type=PATH, metavar="DIR", help="Receives the results. By default a new folder under out/."),
    option("--overwrite", is_flag=True, help="Replace the results that --out holds."),
    option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="Decides every random choice."),
    option("--init-text", callback=unescape, metavar="TEXT", help="Start the prompt from this text."),
    option("--chat", is_flag=True, help="Make each text a user's turn in the model's chat template."),
    option("--system", callback=unescape, metavar="TEXT", help="The system turn of each chat."),
    option("--prompt-at", type=click.Choice(PLACES), default="start", help="Where in each row the prompt goes."),
    option("--eos", is_flag=True, help="End each target with the end-of-text token, so that generation stops."),
    option("--dp", type=COUNT, default=1, metavar="N", help="Under torchrun, copies of the pipeline."),
)
