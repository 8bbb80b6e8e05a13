"""JSON files: one value, or records as JSON lines or an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minillm.analysis.records.record import FileRecord
from minillm.analysis.records.text import line_error, read_text
from minillm.analysis.records.values import DECODER, JsonObject
from minillm.errors import MinillmError

_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")  # Files that were joined have a byte-order mark in the middle.
_TOO_DEEP = "the JSON is nested too deeply"


def read_json(path: Path) -> Any:
    """Read a file that holds one JSON value."""
    text = read_text(path)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid(path, error) from None
    except RecursionError:
        raise line_error(path, 1, _TOO_DEEP) from None


def json_records(path: Path, text: str) -> Iterator[FileRecord]:
    """Yield the objects of JSON lines or of an array. Each is parsed only when it is asked for."""
    is_in_array = False
    line = 1
    start = end = 0
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start, end = found.span()
        if found[0] == ("]" if is_in_array else "["):
            is_in_array = not is_in_array
            continue
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            began = f", in the record that starts on line {line}" if line < error.lineno else ""
            raise _invalid(path, error, began) from None
        except RecursionError:
            raise line_error(path, line, _TOO_DEEP) from None
        if not isinstance(value, JsonObject):
            raise line_error(path, line, "expected a JSON object")
        yield FileRecord(line, value.pairs)
    if is_in_array:
        raise line_error(path, text.rstrip().count("\n") + 1, "not valid JSON (the array has no closing bracket)")


def _invalid(path: Path, error: json.JSONDecodeError, remark: str = "") -> MinillmError:
    return line_error(path, error.lineno, f"not valid JSON ({error.msg.removesuffix(' at')}){remark}")
