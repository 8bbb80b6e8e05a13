"""JSON settings, read with their types checked."""

import json
import logging
import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from minillm.errors import MinillmError
from minillm.text.files import read_text

_warn_once = cache(logging.getLogger(__name__).warning)  # a Hub config is parsed before the download and after it


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    return parse_json(read_text(path), str(path))


def parse_json(text: str, origin: str) -> dict[str, Any]:
    """Parse text that must be a JSON object. `origin` names it in errors."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MinillmError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise MinillmError(f"{origin} must hold a JSON object")
    return values


@dataclass(frozen=True)
class JsonFields:
    """A JSON object whose getters check each value's type and range, and name `origin` in their errors.

    A getter's `default` stands in for a missing key and for null. Without one, the key is required.
    """

    values: Mapping[str, Any]
    origin: str

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, problem: str) -> MinillmError:
        return MinillmError(f"{self.origin}: {problem}")

    def notice(self, text: str) -> None:
        _warn_once(f"{self.origin}: {text}.")

    def ignore(self, keys: Collection[str]) -> None:
        """Give notice that these keys, if there are any, have no effect."""
        if keys:
            names = ", ".join(key if key.isidentifier() else reprlib.repr(key) for key in sorted(keys))
            self.notice(f"{names} {'is' if len(keys) == 1 else 'are'} ignored, as in transformers")

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None, *, least: float = 0, most: float = 1e30) -> float:
        value = self._get(key, default)
        if not _is_positive(value) or not least <= value <= most:
            raise self._wrong(key, f"a number {f'of at least {least:g}' if least else 'above 0'}, up to {most:g}")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        value = self._get(key, None)
        if not isinstance(value, list | tuple) or len(value) != length or not all(map(_is_positive, value)):
            raise self._wrong(key, f"a list of {length} positive numbers")
        return tuple(map(float, value))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false")
        return value

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(f"{key} {reprlib.repr(value)} is not supported; minillm knows {', '.join(choices)}")
        return value

    def section(self, key: str) -> dict[str, Any]:
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, "an object")
        return value

    def _get(self, key: str, default: Any) -> Any:
        if key not in self and default is None:
            raise self.error(f"{key} is missing")
        return self.values[key] if key in self else default

    def _wrong(self, key: str, expected: str) -> MinillmError:
        return self.error(f"{key} must be {expected}, not {reprlib.repr(self.values.get(key))}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf
