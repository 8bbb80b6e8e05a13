"""The values in a record: JSON as it was typed, and the lists and objects that a table's cell spells out."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_STRING_AND_GAP = re.compile(rf"""({_STRING})(\s+(?=['"]))?""")


class JsonObject(dict[str, Any]):
    """A JSON object that remembers a key given twice, which a dict would silently drop."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


# Numbers stay as they were typed, so JSON and CSV agree. NaN is how pandas marks a missing value.
DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,
    object_pairs_hook=JsonObject,
)


def parsed(cell: str) -> Any:
    """Return the list or object that a cell spells as JSON, or as Python or NumPy print it. Otherwise return None."""
    with suppress(ValueError, RecursionError):
        return DECODER.decode(cell)
    # NumPy prints no commas, and Python would join the strings into one.
    with_commas = _STRING_AND_GAP.sub(lambda found: f"{found[1]}," if found[2] else found[1], cell.strip())
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return DECODER.decode(json.dumps(ast.literal_eval(with_commas)))
    return None
