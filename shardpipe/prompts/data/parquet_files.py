"""Rows from Parquet, through pyarrow. Only the wanted columns are read, a batch at a time."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shardpipe.prompts.data.records import AnyRow, Columns
from shardpipe.prompts.data.rows import MAX_FILE_BYTES, DataError, Number

if TYPE_CHECKING:
    import pyarrow

_BATCH_ROWS = 1024
_BUFFER_BYTES = 2**20  # Without one, pyarrow reads a whole row group's column at once.


def parquet_rows(path: Path, columns: Columns) -> Iterator[AnyRow]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ImportError(f"{path} is a Parquet file: run `pip install 'shardpipe[parquet]'`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            schema = file.schema_arrow
            choice = columns.choose(path, None, schema.names)
            names, number, size = [schema.names[at] for at in choice.positions], 0, 0
            for batch in file.iter_batches(_BATCH_ROWS, columns=list(dict.fromkeys(names)), use_threads=False):
                arrays = [_decoded(batch.column(name)) for name in names]
                if (size := size + sum(array.nbytes for array in arrays)) > MAX_FILE_BYTES:
                    cause = (
                        f"unpacked, the columns are over the limit of {MAX_FILE_BYTES / 2**30:g} GiB: take a sample."
                    )
                    raise DataError(path, None, cause)
                in_json = [array.type if _holds_json(array.type) else None for array in arrays]
                for values in zip(*map(_values, arrays), strict=True):
                    number += 1
                    try:
                        parsed = list(map(_parsed, values, in_json))
                    except (json.JSONDecodeError, RecursionError) as error:
                        raise DataError(path, number, f"not valid JSON ({error}): export the file again.") from None
                    yield choice.row(number, parsed)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise DataError(path, None, f"not readable as Parquet ({error}): copy or export it again.") from error


def _is_json(kind: "pyarrow.DataType") -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: "pyarrow.DataType") -> bool:
    return _is_json(kind) or any(_holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _parsed(value: object, kind: "pyarrow.DataType | None") -> object:
    """`datasets` stores values of mixed types, and turns with different keys, as the text of their JSON."""
    if kind is None:
        return value
    if isinstance(value, list):
        return [_parsed(each, kind.field(0).type) for each in value]
    if isinstance(value, dict):
        return {key: _parsed(each, kind.field(key).type) for key, each in value.items()}
    if isinstance(value, str) and _is_json(kind):
        return json.loads(value, parse_int=Number, parse_float=Number)
    return value


def _decoded(array: "pyarrow.Array") -> "pyarrow.Array":
    """A data frame's categories are stored as a dictionary."""
    return array.dictionary_decode() if hasattr(array, "dictionary_decode") else array


def _values(array: "pyarrow.Array") -> list[object]:
    """As the JSON reader gives them. Arrow spells a float32 with its own digits, where Python would add more."""
    from pyarrow import types

    kind = array.type
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        spelt = array.cast("string").to_pylist()
        return [text and (Number(text) if math.isfinite(float(text)) else float(text)) for text in spelt]
    return (array.cast("string") if types.is_temporal(kind) or types.is_binary(kind) else array).to_pylist()
