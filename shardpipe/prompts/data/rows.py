"""What the readers share: a row, how columns are matched, and the limits."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import lru_cache
from pathlib import Path
from typing import TypeGuard

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARS = 1_000_000
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

_SURROGATE = re.compile("[\ud800-\udfff]")

Row = tuple[int, list[str]]  # the line it starts on, and the values of the wanted columns


class Number(str):
    """A number as a table or JSON spells it. Unlike a JSON string, it may have gained or lost decimal zeros."""

    __slots__ = ()


class Indented(str):
    """A table's cell that starts with indentation, and is not in quotes."""

    __slots__ = ()


class DataError(ValueError):
    """Data cannot be read as it stands. Without a path it came from Python, and `line` is the example's number."""

    def __init__(self, path: Path | None, line: int | None, cause: str) -> None:
        super().__init__(path, line, cause)

    def __str__(self) -> str:
        path, line, cause = self.args
        return f"{place(str(path or ''), line)}: {cause}"


def unit_of(file: str) -> str:
    """Parquet has no lines."""
    return "row" if file.lower().endswith(PARQUET_SUFFIXES) else "line"


def place(file: str, line: int | None) -> str:
    if not file:
        return f"example {line}"
    return f"{file}, {unit_of(file)} {line}" if line else file


def fold(name: str) -> str:
    """A column's name without what people vary: case, and spaces or underscores around and between words."""
    return " ".join(name.replace("\ufeff", "").replace("_", " ").casefold().split())


@lru_cache(maxsize=1024)  # a million rows have few keys
def words_of(key: str) -> str:
    """As "loss weight" for `loss_weight`, `Loss-Weight` and `lossWeight`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key))).casefold()


def shorten(value: str) -> str:
    """A value from a file, fit for a one-line message."""
    return repr(value if len(value) <= 40 else value[:37] + "...")


def describe(value: object) -> str:
    """In JSON's words."""
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    kinds = {Number: "a number", int: "a number", str: "a string", list: "a list", Mapping: "an object"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), f"of type {type(value).__name__}")


def is_list(value: object) -> TypeGuard[Iterable[object]]:
    """A data frame gives arrays for lists."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def is_absent(value: object) -> bool:
    """Tables, Arrow and data frames each have their own way to leave a value out."""
    if isinstance(value, str):
        return not value.strip()
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, Sized) and not len(value))
    )


def blank_or_broken(name: str, value: str) -> str | None:
    if not value or value.isspace():
        return f"the {name} is empty: fill it in or remove the row."
    if not value.isascii() and _SURROGATE.search(value):
        return f"the {name} holds half of a character (a lone surrogate): it may have been cut short."
    return None


def find_columns(
    path: Path | None, line: int | None, names: Sequence[str], wanted: Sequence[str], remedy: str = ""
) -> list[int]:
    """The position among `names` of each wanted column."""
    positions = []
    for column in wanted:
        matches = [i for i, name in enumerate(names) if fold(name) == fold(column)]
        if len(matches) > 1:
            raise DataError(path, line, f"{len(matches)} columns are named {column!r}: rename all but one.")
        if not matches:
            cause = f"no column {column!r} among {', '.join(map(shorten, names[:10])) or 'nothing'}"
            if path is None:
                raise DataError(path, line, f"{cause}. Give the keys 'text' and 'target', or 'messages'.")
            if remedy and {"messages", "conversations"} & set(
                map(fold, names)
            ):  # Only a table's reader has a remedy to add.
                raise DataError(path, line, f"{cause}. A table holds no conversations: use JSON Lines or Parquet.")
            raise DataError(path, line, f"{cause}. Name the columns with --text-column and --target-column.{remedy}")
        positions.append(matches[0])
    return positions


def row_too_long(path: Path, line: int, remedy: str = "") -> DataError:
    return DataError(path, line, f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters.{remedy}")
