"""Timing, and the description of the machine that goes with every table."""

import itertools
import platform
import time
import timeit
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_limits

from fastpg._kernels import BUILD
from fastpg.resources import cpu_count


def machine(*packages):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", *packages))
    return (
        f"{names[0] if names else platform.machine()}, {cpu_count()} cores, the {BUILD} kernels; "
        f"Python {platform.python_version()}, {versions}."
    )


def seconds(function, inputs=(None,), blas_threads=None, patience=0.02):
    """The best time of one call. The inputs alternate, so that no result can be reused."""
    upcoming = itertools.cycle(inputs)
    timer = timeit.Timer(lambda: function(next(upcoming)))
    time.sleep(7 * patience)  # the last contender's idle threads spin for a while
    with threadpool_limits(blas_threads, "blas") if blas_threads else nullcontext():
        once = timer.timeit(1)
        if once > 5 * patience:
            return once
        calls = max(2, int(patience / timer.timeit(1)))
        return min(timer.repeat(4, calls)) / calls


def duration(time):
    unit, scale = ("s", 1) if time >= 1 else ("ms", 1e3) if time >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{time * scale:.3g}'):g} {unit}"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))
