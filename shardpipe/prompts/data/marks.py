"""The keys by which data sets say what to learn. Each is obeyed or refused: to drop one would train on other data."""

import re
from collections.abc import Iterable, Mapping

from shardpipe.prompts.data.rows import is_absent, is_list, shorten

# On a turn, each of these says "learn this", or the opposite.
_TURN_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask", "loss", "train", "training", "learn", "label")
_OPPOSITE_KEYS = ("masked",)
_SPAN_KEYS = ("train_detail", "train_details", "training_detail", "labels", "mask")  # These choose within a turn.

_REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
PREFERENCES = (*_REJECTED, "chosen", "chosen_response", "preferred_output")
_VERDICTS = ("label", "kto_tag")
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "train")
_TOKEN_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
ROW_KEYS = (*PREFERENCES, *_VERDICTS, *_WEIGHTS, *_TOKEN_MASKS, "labels", "mask")

_YES, _NO = re.compile(r"true|1(\.0+)?"), re.compile(r"false|0(\.0+)?")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")


def turn_marks(message: Mapping[str, object], name: str) -> dict[str, bool]:
    """For each key by which the turn says so, whether it is to be learned."""
    marks = {}
    for key, value in message.items():
        if key in _SPAN_KEYS and not is_absent(value):
            raise ValueError(f"{name} has {key!r}, but a turn is learned whole or not at all: use 'weight' instead.")
        if key in _TURN_KEYS + _OPPOSITE_KEYS and not is_absent(value):
            if not (_YES.fullmatch(word := _word(value)) or _NO.fullmatch(word)):
                raise ValueError(f"{name} has the {key} {shorten(str(value))}: give 1 or 0, or true or false.")
            marks[key] = bool(_YES.fullmatch(word)) != (key in _OPPOSITE_KEYS)
    if len(set(marks.values())) > 1:
        raise ValueError(f"{name} has {' and '.join(map(repr, marks))}, which disagree: keep one.")
    return marks


def check_row(values: Mapping[str, object], is_dialogue: bool) -> None:
    """`values` are a row's other columns. Outside a dialogue, a label of 0 is only the number of a class."""
    for key, value in values.items():
        if key in ROW_KEYS and (cause := _objection(key, value, is_dialogue)):
            raise ValueError(f"the column {key!r} {cause}. If the column means something else, rename it.")


def _objection(key: str, value: object, is_dialogue: bool) -> str | None:
    word = _word(value)
    if key in PREFERENCES:
        return "compares replies: name the one to learn with --target-column, or its conversation with --text-column"
    if key in _VERDICTS and (word == "false" or (is_dialogue and (_NO.fullmatch(word) or word == "-1"))):
        return f"is {word}, which marks the reply as bad, and every row is learned: remove the row"
    if key in _WEIGHTS and (word == "false" or _NUMBER.fullmatch(word)) and not _YES.fullmatch(word):
        return f"is {word}, but all rows count the same: remove the row, or make it 1"
    # NeMo names the role that is only read.
    masks = (key in _TOKEN_MASKS and not _YES.fullmatch(word)) or (key == "mask" and is_dialogue and word != "user")
    if masks or (key == "labels" and is_list(value) and _leaves_out(value)):
        return "chooses parts to learn, but a target is learned whole: remove it, and mark turns with 'weight'"
    return None


def _leaves_out(labels: Iterable[object]) -> bool:
    return any(_word(label) in ("false", "-100") for label in labels)


def _word(value: object) -> str:
    return str(value).strip().casefold()
