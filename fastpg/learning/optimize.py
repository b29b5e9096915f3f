"""`optimize`: run a method, record its progress, and share the runs among workers."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastpg.arguments import as_count, as_generator, as_indices, as_instance, as_number, as_workers
from fastpg.arrays import FloatArray, IntArray
from fastpg.errors import ModelError, holding_warnings, warn
from fastpg.exact.problem import Problem, as_problem
from fastpg.learning.methods import GradientAscent, Method, OnlineActorCritic, Reinforce, step_sizes
from fastpg.learning.runs import GROUP, ExactRuns, Runs, SteppedRuns, Stop
from fastpg.learning.sampled_runs import ActorCriticRuns, ReinforceRuns
from fastpg.resources import cpu_count, in_order, require_memory, shares
from fastpg.sampling.estimators import ActionValue, model_words
from fastpg.sampling.monte_carlo import seeds_for
from fastpg.solvers.choice import THREAD_COST
from fastpg.solvers.core import core_of

CAUSES = {
    Stop.OVERFLOW: "theta is no longer finite",
    Stop.SATURATED: "the policy became so saturated that the way out of some states underflows",
    Stop.ENDLESS: "the episodes of one update went on for tens of millions of steps",
    Stop.CRITIC_OVERFLOW: "the critic is no longer finite, so reduce critic_step_size too",
}
STRETCH_COST = 2e9  # multiply-adds between two looks at Ctrl-C and the progress bar
HELD_ENTRIES = 2**23  # of theta, in the snapshots of one stretch


@dataclass(frozen=True, eq=False, repr=False)
class Optimization:
    """The final `theta`, and the exact J after each of `recorded_steps` steps in `objectives`.

    `converged` says whether the tolerance was met. A run that `diverged` stopped there, and its
    objectives are nan from then on. A batch's axes come first.
    """

    theta: FloatArray
    objectives: FloatArray
    recorded_steps: IntArray
    converged: Any
    diverged: Any

    def __repr__(self) -> str:
        healthy = self.objectives[~np.asarray(self.diverged)]
        first, last = healthy[..., 0].mean(), healthy[..., -1].mean()
        state = f"converged={self.converged}"
        if np.ndim(self.converged):
            state = f"mean of {len(healthy):,} runs, {np.sum(self.converged):,} converged"
        if np.any(self.diverged):
            state += f", {np.sum(self.diverged):,} more diverged"
        steps = self.recorded_steps[-1]
        return f"Optimization(objective {first:.6g} to {last:.6g} in {steps:,} steps, {state})"


class Outcome(NamedTuple):
    """How some runs went, with one row for each; and the warnings that they gave."""

    thetas: FloatArray
    objectives: FloatArray
    stop: IntArray
    stopped_at: IntArray
    warnings: list[Warning]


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
        `NaturalAscent` goes on until no log-probability rises faster than this either.
    record: the step numbers at which to record J. By default there are up to 1,001, evenly spaced,
        and fewer where J costs more than a step.
    workers: a thread count or an Executor; a seed gives the same bits for any.
    """
    problem, workers, generator = as_problem(problem), as_workers(workers), as_generator(rng)
    method = as_instance(
        "method", method, Method, "one of fastpg.optimizers, such as GradientAscent(0.1)"
    )
    steps, table = as_count("steps", steps, 0, 10**15), core_of(problem).table
    tolerance = -1.0 if tolerance is None else as_number("tolerance", tolerance, 0)
    theta = table.read(theta, batch=True)
    count = theta.size // table.size
    if not count:
        raise ModelError("theta is an empty batch. Give at least one.")
    require_memory(56 * theta.size + 1000 * count, f"A batch of {count:,} runs")
    thetas, seeds = table.checked(theta).reshape(count, -1), seeds_for(generator, count)
    runs = _runs_for(problem, method)(problem, method, thetas, seeds, tolerance)
    if record is None:
        record = _record_steps(runs, steps)
    record_at = np.unique(np.append(as_indices("record", record, steps + 1), [0, steps]))
    require_memory(32 * count * len(record_at), "The record of the objectives")

    if isinstance(workers, Executor):
        outcome = _share_out(workers, runs, seeds, record_at)
    else:
        repays_threads = count * steps * runs.step_cost > THREAD_COST
        outcome = _run(runs, record_at, workers or (cpu_count() if repays_threads else 1), True)
    return _result(outcome, record_at, theta.shape[: -len(table.shape)], table.shape)


def _runs_for(problem: Problem, method: Method) -> type[Runs]:
    compiled = core_of(problem).compiled
    if isinstance(method, OnlineActorCritic):
        return ActorCriticRuns
    if isinstance(method, Reinforce):
        words = model_words(method.estimator)
        needs_more_than_v = "optimal" in words or (
            words and isinstance(method.estimator, ActionValue)
        )
        return SteppedRuns if compiled.class_count or needs_more_than_v else ReinforceRuns
    has_direction = isinstance(method, GradientAscent) or compiled.tabular
    return ExactRuns if compiled.careful_first and has_direction else SteppedRuns


def _result(
    outcome: Outcome, record_at: IntArray, batch: tuple[int, ...], shape: tuple[int, ...]
) -> Optimization:
    thetas, objectives, stop, stopped_at, warnings = outcome
    converged, diverged = stop == Stop.CONVERGED, stop > Stop.CONVERGED
    if diverged.any():
        run = int(diverged.argmax())
        cause = f"by step {stopped_at[run]:,}: {CAUSES[stop[run]]}. Use a smaller step_size."
        if diverged.all():
            raise ModelError(f"{'Every run' if batch else 'The run'} diverged {cause}")
        warnings.append(
            RuntimeWarning(
                f"{diverged.sum():,} of {len(stop):,} runs diverged and were stopped: see "
                f"`diverged`. The first did so {cause}"
            )
        )
    with holding_warnings() as kinds:  # several workers may have given the same one
        for warning in warnings:
            warn(warning)
    for warning in kinds:
        warn(warning)
    if stop.all():  # the record ends where the last run did
        end = stopped_at.max()
        kept = np.append(record_at[:-1] < end, True)
        record_at, objectives = np.append(record_at[kept][:-1], end), objectives[:, kept]
    flags = [x.reshape(batch) if batch else bool(x[0]) for x in (converged, diverged)]
    return Optimization(
        thetas.reshape(batch + shape), objectives.reshape(*batch, -1), record_at, *flags
    )


def _record_steps(runs: Runs, steps: int) -> IntArray:
    count = 1000
    if not runs.records_freely:  # a small share of the work, or a few milliseconds
        cost = runs.core.solvers.first.cost
        count = int(min(count, max(0.2 * steps * runs.step_cost / cost, min(2e7 / cost, 20), 1)))
    return np.arange(0, steps, max(1, -(-steps // count)))


def _share_out(executor: Executor, runs: Runs, seeds: Any, record_at: IntArray) -> Outcome:
    steps, count = int(record_at[-1]), len(runs.thetas)
    lists = {  # a function may not pickle
        name: step_sizes(name, x, 0, steps)
        for name, x in vars(runs.method).items()
        if name.endswith("step_size") and callable(x)
    }
    groups = shares(max(count // GROUP, 1), count * steps * runs.step_cost / 20)
    cuts = [GROUP * first for first, _ in groups[1:]]
    tasks = [
        (runs.problem, replace(runs.method, **lists), *part, runs.tolerance, record_at)
        for part in zip(np.split(runs.thetas, cuts), np.split(seeds, cuts), strict=True)
    ]
    *arrays, warnings = zip(*in_order(executor, _run_remotely, tasks), strict=True)
    thetas, objectives, stop, stopped_at = map(np.concatenate, arrays)
    return Outcome(thetas, objectives, stop, stopped_at, [x for part in warnings for x in part])


def _run_remotely(
    problem: Problem,
    method: Method,
    thetas: FloatArray,
    seeds: Any,
    tolerance: float,
    record_at: IntArray,
) -> Outcome:
    runs = _runs_for(problem, method)(problem, method, thetas, seeds, tolerance)
    return _run(runs, record_at, 1, False)


def _run(runs: Runs, record_at: IntArray, threads: int, show: bool) -> Outcome:
    objectives = np.full((len(runs.thetas), len(record_at)), np.nan)
    with holding_warnings() as warnings:
        for first, last in _stretches(runs, record_at, show):
            a, b = np.searchsorted(record_at, [first, last])
            objectives[:, a:b] = runs.advance(first, last, record_at[a:b], threads)
            if runs.stop.all():
                break
        final = runs.finish(int(record_at[-1]))
    final[runs.stop > Stop.CONVERGED] = np.nan
    objectives = np.where(record_at >= runs.stopped_at[:, None], final[:, None], objectives)
    return Outcome(runs.thetas, objectives, runs.stop, runs.stopped_at, warnings)


def _stretches(runs: Runs, record_at: IntArray, show: bool) -> Iterator[tuple[int, int]]:
    """Ranges of steps that each take a fraction of a second, and whose snapshots stay small."""
    steps = int(record_at[-1])
    stride = int(min(max(STRETCH_COST / (len(runs.thetas) * runs.step_cost), 1), 2**20))
    if not runs.records_freely:
        held = max(1, HELD_ENTRIES // runs.thetas.size)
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
