from collections.abc import Collection


class MinillmError(ValueError):
    """Something the user can put right. The message is one line that names the cause."""


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise MinillmError(f"there is no {what} {value!r}: choose from {', '.join(choices)}")


def check_range(what: str, value: float | None, lowest: float, highest: float) -> None:
    """None stands for a default, and passes."""
    if value is not None and not lowest <= value <= highest:
        raise MinillmError(f"{what} must be from {lowest:,} to {highest:,}, not {value:,}")
