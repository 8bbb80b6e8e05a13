"""One record of a file, whatever the file's format."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from minillm.analysis.records.text import SURROGATE, as_typed
from minillm.analysis.records.values import JsonObject, parsed
from minillm.errors import MinillmError

T = TypeVar("T")

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OPENS_A_LIST = re.compile(r"""\s*\[\s*(['"]|\[\s*['"]|\{\s*['"])""")
_OPENS_A_COLLECTION = re.compile(r"""\s*([({]\s*('[^']*'|"[^"]*")\s*,|array\(\[)""")  # a tuple, a set or an array
_OPENS_AN_OBJECT = re.compile(r"""\s*\{\s*['"][^'"]*['"]\s*:""")


class FileRecord:
    """One JSON object or one row of a table. Its getters check a field's type, and name the field if it is wrong.

    It keeps track of the fields that were asked for, so that the others can be named as unused.
    """

    def __init__(self, line: int, pairs: Iterable[tuple[str, Any]], is_row: bool = False, within: str = "") -> None:
        self.line = line
        self.is_row = is_row
        self.within = within  # where a nested record is, such as "ctxs[3]."
        self.fields: dict[str, Any] = {}
        self._given_twice: set[str] = set()
        for name, value in pairs:
            if self.fields.setdefault(key := key_of(name), value) != value:
                self._given_twice.add(key)
        self._used: set[str] = set()
        self._passed_over: list[str] = []
        self._nested_records: list[FileRecord] = []

    def has(self, key: str) -> bool:
        """False for a key that is absent or null, and for an empty cell."""
        return self.fields.get(key) not in (None, "") or key in self._given_twice

    def first_of(self, *keys: str) -> str:
        """Return the first of a field's names that has a value, or else the first that is there, or else the first."""
        return next(filter(self.has, keys), None) or next((key for key in keys if key in self.fields), keys[0])

    def holds_records(self, key: str) -> bool:
        """True if the field is an object, or a list that starts with one."""
        value = self.fields.get(key)
        if isinstance(value, str):
            return bool(_OPENS_AN_OBJECT.match(value.lstrip().removeprefix("[")))
        return isinstance(value[0] if isinstance(value, list) and value else value, JsonObject)

    def spells_list(self, key: str) -> bool:
        """True for a table's cell that is a list of quoted texts, as pandas saves one."""
        cell = self.fields.get(key) or ""
        return self.is_row and bool(_OPENS_A_LIST.match(cell)) and isinstance(parsed(cell), list)

    def text(self, key: str) -> str:
        return self._text(key, self._value(key))

    def integer(self, key: str) -> int:
        value = self._value(key)
        with suppress(ValueError):
            if isinstance(value, str) and float(value).is_integer():
                return int(float(value))
        raise self._wrong(key, "a whole number", value)

    def flag(self, key: str) -> bool:
        if (flag := _FLAGS.get(str(self._value(key)).strip().lower())) is None:
            raise self._wrong(key, "true or false", self.fields[key])
        return flag

    def record(self, key: str) -> "FileRecord":
        return self._nested(key, self._value(key))

    def texts(self, key: str) -> list[str]:
        return self._each(key, self._text)

    def all_texts(self, key: str) -> list[str]:
        """As `texts`, and lists within the list are taken apart."""
        return [text for texts in self._each(key, self._flattened) for text in texts]

    def records(self, key: str) -> list["FileRecord"]:
        return self._each(key, self._nested)

    def pairs(self, key: str) -> list[tuple[str, str]]:
        return self._each(key, self._pair)

    def pass_over(self, what: str) -> None:
        """Name as unused a part of a field that was read."""
        self._passed_over.append(self.within + what)

    def unused(self) -> Iterator[str]:
        """Yield the name of each field that has a value and was never asked for, in nested records too."""
        yield from self._passed_over
        for key, value in self.fields.items():
            if key not in self._used and self.has(key) and value not in ([], {}):
                yield self.within + key
        for record in self._nested_records:
            yield from record.unused()

    def _value(self, key: str) -> Any:
        if key in self._given_twice:
            raise MinillmError(f"{self.within + key!r} is given twice")
        if self.fields.get(key) is None:
            raise MinillmError(f"{self.within}{key} is missing")
        self._used.add(key)
        return self.fields[key]

    def _each(self, key: str, convert: Callable[[str, Any], T]) -> list[T]:
        """A lone value is a list of one, and an empty cell a list of none."""
        value = self._value(key)
        if isinstance(value, str):
            value = self._list_or_text(key, value)
        if not isinstance(value, list):
            return [convert(key, value)] if self.has(key) else []
        return [convert(f"{key}[{place}]", item) for place, item in enumerate(value)]

    def _list_or_text(self, key: str, text: str) -> list[Any] | str:
        """Return the list that a text spells, or the text if it spells none. What may be either is refused."""
        is_plural = key.endswith("s")
        has_quoted_items = bool(_OPENS_A_LIST.match(text) or (is_plural and _OPENS_A_COLLECTION.match(text)))
        if not has_quoted_items and not (text.lstrip().startswith("[") and text.rstrip().endswith("]")):
            return text
        items = parsed(text)
        # JSON can write a list as such, so only a table has to spell one in a text.
        if isinstance(items, list) and (is_plural or (self.is_row and has_quoted_items)):
            return items
        if is_plural or has_quoted_items or (self.is_row and isinstance(items, list)):
            raise MinillmError(
                f"{self.within}{key} is {text!r:.40}, which may be one text or a list: "
                'write it as a JSON list with each text in double quotes, such as ["[1, 2]"] or ["1", "2"]'
            )
        return text

    def _text(self, name: str, value: Any) -> str:
        if isinstance(value, bool):
            return str(value)
        if not isinstance(value, str):
            raise self._wrong(name, "text", value)
        if not value.isascii() and (half := SURROGATE.search(value)):
            raise MinillmError(
                f"{self.within}{name} has {half[0]!r}, which is half of a character such as an emoji: "
                "delete it or restore the other half, and save the file as UTF-8"
            )
        return as_typed(value)

    def _flattened(self, name: str, value: Any) -> list[str]:
        return [self._text(name, item) for item in (value if isinstance(value, list) else [value])]

    def _pair(self, name: str, value: Any) -> tuple[str, str]:
        if not isinstance(value, list) or len(value) != 2:
            raise self._wrong(name, "a pair", value)
        return self._text(name, value[0]), self._text(name, value[1])

    def _nested(self, name: str, value: Any) -> "FileRecord":
        found = parsed(value) if isinstance(value, str) and _OPENS_AN_OBJECT.match(value) else value
        if not isinstance(found, JsonObject):
            raise self._wrong(name, "a JSON object", value)
        record = FileRecord(self.line, found.pairs, within=f"{self.within}{name}.")
        self._nested_records.append(record)
        return record

    def _wrong(self, name: str, wanted: str, value: Any) -> MinillmError:
        return MinillmError(f"{self.within}{name} must be {wanted}, not {json.dumps(value):.40}")


@lru_cache(maxsize=1024)  # Every record repeats the same few names.
def key_of(name: str) -> str:
    """Return a column's name in snake case, without the characters that cannot be seen."""
    return "".join(filter(str.isprintable, "_".join(name.lower().replace("-", " ").split())))
