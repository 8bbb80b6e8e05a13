"""Which lengths are tried, where a needle goes in each, and which needle that is."""

import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import NamedTuple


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


def rotate(n_needles: int, n_branches: int, per_branch: int, seed: int) -> list[set[int]]:
    """Deal the needles' indices out to the branches in a shuffled order, starting again whenever they run out."""
    turns = cycle(random.Random(seed).sample(range(n_needles), n_needles))
    return [set(islice(turns, per_branch)) for _ in range(n_branches)]
