"""`optimize`: run a method, record its progress, and share the runs among workers."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastpg.arguments import as_count, as_generator, as_indices, as_instance, as_number, as_workers
from fastpg.arrays import FloatArray, IntArray
from fastpg.errors import ModelError, UnderflowError
from fastpg.exact.problem import Problem, as_problem
from fastpg.learning.methods import Method, step_sizes
from fastpg.learning.runs import GROUP, SATURATED, Runs, check_finite, diverged, runs_for
from fastpg.resources import cpu_count, in_order, require_memory, shares
from fastpg.sampling.monte_carlo import seeds_for


@dataclass(frozen=True, eq=False, repr=False)
class Optimization:
    """The final `theta`, and the exact J after each of `recorded_steps` steps in `objectives`.

    `converged` says whether the tolerance was met. A batch's axes come first.
    """

    theta: FloatArray
    objectives: FloatArray
    recorded_steps: IntArray
    converged: Any

    def __repr__(self) -> str:
        first, last = self.objectives[..., 0].mean(), self.objectives[..., -1].mean()
        runs = np.size(self.converged)
        state = f"converged={self.converged}"
        if np.ndim(self.converged):
            state = f"mean of {runs:,} runs, {np.sum(self.converged):,} converged"
        steps = self.recorded_steps[-1]
        return f"Optimization(objective {first:.6g} → {last:.6g} in {steps:,} steps, {state})"


def optimize(
    problem: Problem,
    theta: ArrayLike,
    method: Method,
    *,
    steps: int,
    tolerance: float | None = None,
    record: ArrayLike | None = None,
    rng: Any = None,
    workers: int | Executor | None = None,
) -> Optimization:
    """Take `steps` steps from theta. A batch of thetas makes independent runs.

    tolerance: stop a run once max|∇J| is at most this. Sampled methods look at recorded steps only.
    record: the step numbers at which to record J. By default there are up to 1,001, evenly spaced,
        and fewer where J costs more than a step.
    workers: a thread count or an Executor; a seed gives the same bits for any.
    """
    problem, workers, generator = as_problem(problem), as_workers(workers), as_generator(rng)
    method = as_instance(
        "method", method, Method, "one of fastpg.optimizers, such as GradientAscent(0.1)"
    )
    steps, table = as_count("steps", steps, 0, 10**15), problem._table
    tolerance = -1.0 if tolerance is None else as_number("tolerance", tolerance, 0)
    theta = table.read(theta, batch=True)
    table.check(theta)
    thetas = theta.reshape(-1, table.size)
    if not len(thetas):
        raise ModelError("theta is an empty batch. Give at least one.")
    seeds = seeds_for(generator, len(thetas))
    runs = runs_for(problem, method)(problem, method, thetas, seeds, tolerance)
    record_at = (
        _record_steps(runs, steps) if record is None else as_indices("record", record, steps + 1)
    )
    record_at = np.unique(np.append(record_at, [0, steps]))
    require_memory(24 * len(thetas) * len(record_at), "The record of the objectives")

    if isinstance(workers, Executor):
        lists = {
            k: step_sizes(k, x, 0, steps)
            for k, x in vars(method).items()
            if k.endswith("step_size") and callable(x)
        }
        groups = shares(max(len(thetas) // GROUP, 1), len(thetas) * steps * runs.step_cost / 20)
        cuts = [GROUP * first for first, _ in groups[1:]]
        tasks = [
            (problem, replace(method, **lists), *part, tolerance, record_at)
            for part in zip(np.split(thetas, cuts), np.split(seeds, cuts), strict=True)
        ]
        parts = zip(*in_order(workers, _run_remotely, tasks), strict=True)
        thetas, objectives, stopped_at = (np.concatenate(part) for part in parts)
    else:
        repays = len(thetas) * steps * runs.step_cost > 2e6
        thetas, objectives, stopped_at = _run(
            runs, record_at, workers or (cpu_count() if repays else 1), True
        )

    converged = stopped_at >= 0
    if converged.all():  # the record ends where the last run did
        kept = np.append(record_at[:-1] < stopped_at.max(), True)
        record_at, objectives = (
            np.append(record_at[kept][:-1], stopped_at.max()),
            objectives[:, kept],
        )
    batch = theta.shape[: -len(table.shape)]
    return Optimization(
        thetas.reshape(theta.shape),
        objectives.reshape(*batch, -1),
        record_at,
        converged.reshape(batch) if batch else bool(converged[0]),
    )


def _record_steps(runs: Runs, steps: int) -> IntArray:
    count = 1000
    if not runs.records_freely:  # a small share of the work, or a few milliseconds
        cost = runs.problem._solvers.current.cost
        count = int(min(count, max(0.2 * steps * runs.step_cost / cost, min(2e7 / cost, 20), 1)))
    return np.arange(0, steps, max(1, -(-steps // count)))


def _run_remotely(
    problem: Problem,
    method: Method,
    thetas: FloatArray,
    seeds: Any,
    tolerance: float,
    record_at: IntArray,
) -> tuple[FloatArray, FloatArray, IntArray]:
    return _run(
        runs_for(problem, method)(problem, method, thetas, seeds, tolerance), record_at, 1, False
    )


def _run(
    runs: Runs, record_at: IntArray, threads: int, show: bool
) -> tuple[FloatArray, FloatArray, IntArray]:
    objectives, steps = np.full((len(runs.thetas), len(record_at)), np.nan), int(record_at[-1])
    last = 0
    try:
        for first, last in _stretches(runs, record_at, show):
            a, b = np.searchsorted(record_at, [first, last])
            objectives[:, a:b] = runs.advance(first, last, record_at[a:b], threads)
            if runs.stopped_at.min() >= 0:
                break
        check_finite(runs, runs.thetas, last)
        final = runs.problem.objective(runs.shaped(runs.thetas))
    except UnderflowError:
        raise diverged(last, SATURATED) from None
    over = record_at >= np.where(runs.stopped_at < 0, steps, runs.stopped_at)[:, None]
    return runs.thetas, np.where(over, final[:, None], objectives), runs.stopped_at


def _stretches(runs: Runs, record_at: IntArray, show: bool) -> Iterator[tuple[int, int]]:
    """Ranges of steps that each take a fraction of a second, and whose snapshots stay small."""
    steps = int(record_at[-1])
    stride = int(min(max(2e9 / (len(runs.thetas) * runs.step_cost), 1), 2**20))
    if not runs.records_freely:
        held = max(1, 2**23 // runs.thetas.size)
        stride = min(stride, max(1, steps * held // len(record_at)))
    starts = range(0, steps, stride)
    if not show or len(starts) < 3:
        yield from ((first, min(first + stride, steps)) for first in starts)
        return
    from tqdm.auto import tqdm

    with tqdm(total=steps, unit="step", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for first in starts:
            yield first, min(first + stride, steps)
            bar.update(min(stride, steps - first))
