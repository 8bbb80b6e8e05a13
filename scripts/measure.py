"""Timing rivals side by side, and printing the comparison."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]


def seconds(work: Work) -> float:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def race(rivals: Mapping[str, Work], rounds: int, warm_up: bool = True) -> dict[str, float]:
    """Median seconds. Rivals take turns, after a round to warm up, so that a drifting machine slows all alike."""
    times = [[seconds(work) for work in rivals.values()] for _ in range(warm_up + rounds)][warm_up:]
    return {name: statistics.median(own) for name, own in zip(rivals, zip(*times, strict=True), strict=True)}


def run_process(*arguments: str) -> tuple[float, float, int]:
    """Run Python with these arguments. Return the seconds to its first output and to its end, and its peak bytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.read(1)
        first_output = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    require(status == 0, f"python {' '.join(arguments)} failed")
    return first_output, time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"error: {failure}, so no speed is reported")


def heading(title: str, *columns: str) -> None:
    """Start a Markdown table, so that the output can go into the docs as it is."""
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
