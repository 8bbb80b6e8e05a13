"""Timing rivals side by side, and printing the comparison."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]
# A process inherits its parent's peak memory, so a small one has to start it.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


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


def run_process(*arguments: str) -> tuple[float, float]:
    """Run Python with these arguments. Return the seconds to its first output and to its end."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.read(1)
        first_output = time.perf_counter() - start
        process.stdout.read()
    require(process.returncode == 0, f"python {' '.join(arguments)} failed")
    return first_output, time.perf_counter() - start


def seconds_and_peak(*arguments: str) -> tuple[float, int]:
    """Run Python with these arguments. Return its seconds and its peak bytes."""
    start = time.perf_counter()
    run = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, sys.executable, *arguments], capture_output=True, check=False
    )
    require(run.returncode == 0, f"python {' '.join(arguments)} failed")
    return time.perf_counter() - start, int(run.stdout) * (1 if sys.platform == "darwin" else 1024)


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
