"""Which lengths are tried, where a needle goes in each, and which needle that is."""

import math
import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import NamedTuple

from minillm.errors import MinillmError

USUAL_PER_CELL = 3


class Cell(NamedTuple):
    """One point of a grid: a haystack's length, and the needle's place in it."""

    length: int  # haystack tokens
    position: int  # haystack tokens before the needle
    depth: float  # the same in percent


def lattice(max_length: int, n_lengths: int = 16) -> Iterator[Cell]:
    """The needle's positions are the same at every length, so a longer trial reuses all of a shorter one's text."""
    for i in range(1, n_lengths + 1):
        for j in range(1, i + 1):
            yield Cell(i * max_length // n_lengths, (2 * j - 1) * max_length // (2 * n_lengths), 100 * (j - 0.5) / i)


def percent(max_length: int, n_lengths: int = 20) -> Iterator[Cell]:
    """The paper's grid: the same ten depths at every length."""
    for i in range(1, n_lengths + 1):
        length = round(i * max_length / n_lengths)
        for depth in (round(100 * j / 9) for j in range(10)):
            yield Cell(length, length * depth // 100, depth)


GRIDS: dict[str, Callable[..., Iterator[Cell]]] = {"lattice": lattice, "percent": percent}


def needles_per_cell(n_needles: int, n_positions: int, asked: int | None) -> int:
    """Return how many needles each cell tries: enough for every needle to have a position."""
    fewest = math.ceil(n_needles / n_positions)
    if asked is not None and asked < fewest:
        raise MinillmError(f"this grid needs `per_cell={fewest}` or more to try each of the {n_needles} needles")
    return min(asked or max(fewest, USUAL_PER_CELL), n_needles)


def rotate(n_needles: int, n_positions: int, per_cell: int | None, seed: int) -> list[set[int]]:
    """Return the indices of the needles that each position gets, from the haystack's start to its end.

    The needles take turns in a shuffled order, so each position has several, and each needle's positions lie far apart.
    A position keeps its needles at every length, which lets those trials share their text.
    """
    count = needles_per_cell(n_needles, n_positions, per_cell)
    turns = cycle(random.Random(seed).sample(range(n_needles), n_needles))
    return [set(islice(turns, count)) for _ in range(n_positions)]
