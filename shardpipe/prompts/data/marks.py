"""The keys by which data sets say what to learn. Each is obeyed or refused: to drop one would train on other data.

Trainers have no common names for them, so a key is told by its words, in any case and with any separator.
"""

import re
from collections.abc import Mapping

from shardpipe.prompts.data.rows import is_absent, is_list, shorten, words_of

_OF_LEARNING = re.compile(r".*\b(weights?|loss(es)?|train(ing|able)?|learn(ed|able)?|mask(s|ed|ing)?|supervised?)\b.*")
# True means "learn this" for the first, and the opposite for the second. Other keys leave open which it is.
_LEARN = re.compile(
    r"((is|do|should|use|calculate|compute|step|turn) )?"
    r"(weight|loss( weight| scale| mask)?|train(ing|able)?|learn(ed|able)?|label)"
)
_LEAVE_OUT = re.compile(r"(is )?(masked|ignored?|skip(ped)?|excluded?)|(no|not|ignore|skip) (loss|train(ing)?|learn)")
_VERDICT = re.compile(r"labels?|kto tag|(is )?(correct|desirable)")
PREFERENCE = re.compile(r".*\b(chosen|rejected|preferred (output|response|answer|reply))\b.*")
# The flags and numbers that logs keep on a turn. Any other may be some trainer's mark.
_METADATA = re.compile(
    r"(.* )?(id|identifier|index|idx|time|timestamp|date|created|at|tokens|count|length|toxic|redacted)|turn"
)

_YES, _NO = re.compile(r"true|1(\.0+)?"), re.compile(r"false|0(\.0+)?")
_FLAG_OR_NUMBER = re.compile(r"true|false|[-+]?\.?\d[\d., ]*(e[-+]?\d+)?")
_BAD = re.compile(r"false|0(\.0+)?|-1|no|bad|wrong|incorrect|rejected|undesirable")
_READ = ("role", "from", "content", "value", "type", "text", "name")


def turn_marks(message: Mapping[str, object], name: str) -> dict[str, bool]:
    """For each key by which the turn says so, whether it is to be learned."""
    marks = {}
    for key, value in message.items():
        if key in _READ or is_absent(value):
            continue
        words, word = words_of(str(key)), _word(value)
        if (is_opposite := bool(_LEAVE_OUT.fullmatch(words))) or _LEARN.fullmatch(words):
            if not (_YES.fullmatch(word) or _NO.fullmatch(word)):
                raise ValueError(f"{name} has the {key} {shorten(str(value))}: give 1 or 0, or true or false.")
            marks[key] = bool(_YES.fullmatch(word)) != is_opposite
        elif is_mark(words) or (_FLAG_OR_NUMBER.fullmatch(word) and not _METADATA.fullmatch(words)):
            remedy = "a turn is learned whole or not at all, so say that with 'weight', or remove the key"
            raise ValueError(f"{name} has {key!r}, which may say what to learn: {remedy}.")
    if len(set(marks.values())) > 1:
        raise ValueError(f"{name} has {' and '.join(map(repr, marks))}, which disagree: keep one.")
    return marks


def is_mark(words: str) -> bool:
    """Whether a key with these words may say what to learn."""
    return any(kind.fullmatch(words) for kind in (_OF_LEARNING, _LEAVE_OUT, _VERDICT, PREFERENCE))


def check_row(values: Mapping[str, object], is_dialogue: bool) -> None:
    """`values` are a row's other columns. Outside a dialogue, a label of 0 is only the number of a class."""
    for key, value in values.items():
        if cause := _objection(words_of(key), value, is_dialogue):
            raise ValueError(f"the column {key!r} {cause}. If the column means something else, rename it.")


def _objection(words: str, value: object, is_dialogue: bool) -> str | None:
    if PREFERENCE.fullmatch(words):
        return "compares replies: name the one to learn with --target-column, or its conversation with --text-column"
    if _VERDICT.fullmatch(words):
        for word in _all_words(value):
            if word in ("false", "-100") or (is_dialogue and _BAD.fullmatch(word)):
                return f"has {word}, which marks a reply as bad, and every row is learned whole: remove the row"
        return None
    if words == "mask" and (not is_dialogue or _word(value) == "user"):  # NeMo names the role that is only read.
        return None
    if (is_opposite := _LEAVE_OUT.fullmatch(words)) or _OF_LEARNING.fullmatch(words):
        for word in _all_words(value):
            is_prose = not (is_dialogue or _FLAG_OR_NUMBER.fullmatch(word) or word == "no" or word.startswith("["))
            if not (is_prose or (_NO if is_opposite else _YES).fullmatch(word)):
                remedy = "remove the row or the column, or mark turns with 'weight'"
                return f"has {shorten(word)}, but all rows count the same, and are learned whole: {remedy}"
    return None


def _all_words(value: object) -> list[str]:
    return list(map(_word, value)) if is_list(value) else [_word(value)]


def _word(value: object) -> str:
    return str(value).strip().casefold()
