"""`sample` and `estimate`.

Episodes fall into a fixed number of blocks, each with its own seed, and the blocks are reduced in
order. So the standard errors cost nothing per step, and the workers do not change a single bit.
"""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastpg._kernels import sampling
from fastpg.arguments import (
    FloatArray,
    IntArray,
    as_generator,
    as_workers,
    cpu_count,
    require_memory,
)
from fastpg.errors import ModelError, TooLargeError
from fastpg.exact.problem import Problem
from fastpg.model.sparse import MOST_ROWS, Sparse
from fastpg.parallel import in_order, shares
from fastpg.sampling.estimators import Estimator, as_estimator, default_estimator
from fastpg.sampling.pace import Pace, pace_of
from fastpg.sampling.recorded import recorded_sums
from fastpg.sampling.rule import Rule
from fastpg.sampling.setting import OnModel
from fastpg.sampling.trajectories import Trajectories


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Monte Carlo means with their standard errors, which are nan for a single episode."""

    gradient: FloatArray
    stderr: FloatArray
    objective: float
    objective_stderr: float
    steps: int

    def __repr__(self) -> str:
        return (
            f"Estimate(objective={self.objective:.6g} ± {self.objective_stderr:.2g}, "
            f"max|gradient|={np.abs(self.gradient).max():.4g} ± {self.stderr.max():.2g}, "
            f"steps={self.steps:,})"
        )


def seeds_for(rng: np.random.Generator, count: int) -> Any:
    """The states of `count` generators, each of four streams."""
    return rng.integers(1, 2**64, (count, 16), np.uint64)


def _blocks(setting: OnModel, pace: Pace) -> IntArray:
    """Each block's first episode, and the end. A large theta makes each block cost more."""
    count = min(pace.episodes, 128 if setting.table.cost < 1e4 else 48)
    return np.arange(count + 1) * pace.episodes // count


def _threads(pace: Pace) -> int:
    return cpu_count() if pace.steps > 1e5 else 1


@contextmanager
def _sampler(setting: OnModel, start: FloatArray, key: str, pace: Pace) -> Iterator[Any]:
    chain, dynamics, A = setting.chain, setting.dynamics, setting.chain.actions
    require_memory(70 * len(chain.outcomes.value), "The sampler's tables")
    if max(len(chain.outcomes.value), setting.table.mask.size) > MOST_ROWS:
        raise ModelError(f"The sampler takes at most {MOST_ROWS:,} outcomes.")
    posterior = None
    if chain.noisy:  # Pr(o | s, a), up to a factor
        rows = chain.sight.taken(np.repeat(np.arange(chain.n), A))
        cells = rows.column * A + rows.row_of_entries() % A
        posterior = Sparse(rows.start, cells, rows.value * dynamics.pi.ravel()[cells], 0)
    bonus = setting.bonus if setting.layout.entropy else None
    sampler = sampling.Sampler(
        chain, setting.table, start, dynamics.pi, dynamics.choice, bonus, posterior, key, pace
    )
    try:
        yield sampler
    except TooLargeError:
        raise
    except MemoryError:
        raise TooLargeError(
            f"Some episodes ran too long for memory (the limit is {pace.most:,} steps at once). "
            "Use a FiniteHorizon, or a theta that ends episodes sooner."
        ) from None


def sample(
    problem: Problem,
    theta: ArrayLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    rng: Any = None,
) -> Trajectories:
    """Run the policy, and keep every step. Rewards include the entropy term.

    An episode terminates at a terminal state or at the horizon. On a discounted task that would
    go on, it is truncated once γ^t < 1e-12. Average reward takes `steps` in place of `episodes`,
    and shares them among independent runs from the stationary distribution.
    """
    setting = OnModel(problem, theta)
    pace = pace_of(setting, None, episodes, steps)
    return _trajectories(setting, pace, as_generator(rng), _threads(pace))


def _trajectories(
    setting: OnModel, pace: Pace, rng: np.random.Generator, threads: int
) -> Trajectories:
    chain, mdp, first = setting.chain, setting.problem.mdp, _blocks(setting, pace)
    seeds, remedy = seeds_for(rng, len(first) - 1), "`estimate` needs no memory for its episodes."
    least = 40 * pace.episodes + 20 * pace.steps * (not pace.ragged or pace.length < pace.limit)
    require_memory(least, f"Keeping {pace.episodes:,} episodes", remedy)
    with _sampler(setting, setting.start, "outcome", pace) as sampler:
        lengths = np.full(pace.episodes, pace.limit)
        if pace.ragged:
            lengths = sampler.lengths(seeds, first, threads)
        place = np.concatenate([[0], np.cumsum(lengths)])
        require_memory(20 * place[-1], f"Keeping {place[-1]:,} steps", remedy)
        empty = np.argmax(mdp.start * mdp.terminal)
        label = np.append(chain.states, empty).astype(np.int32)
        states, seen, actions, last, rewards, running = sampler.episodes(
            seeds, first, threads, place, label, chain.arrival
        )
    sight = mdp._sight
    is_certain = len(sight.column) == mdp.n_states and not chain.noisy
    episodes = Trajectories.__new__(Trajectories)
    episodes.__setstate__(
        {
            "observations": seen,
            "actions": actions,
            "rewards": rewards,
            "lengths": lengths,
            "truncated": running & (pace.limit != setting.layout.horizon),
            "final_observations": sight.column[last] if is_certain else None,
            "available": mdp._mask,
            "states": states,
            "_final_states": last,
            "_n_states": mdp.n_states,
            "_gamma": setting.gamma,
            "_continuing": setting.average,
        }
    )
    return episodes


def estimate(
    problem: Problem,
    theta: ArrayLike,
    estimator: Estimator | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    rng: Any = None,
    workers: int | Executor | None = None,
) -> Estimate:
    """Estimate ∇J and J by Monte Carlo, in memory that does not grow with the episodes.

    The default estimator is `RewardToGo()`, or `ActionValue("exact")` under average reward, which
    takes `steps` in place of `episodes`. `workers` is a thread count or an Executor; a seed gives
    the same bits for any.
    """
    setting, workers, generator = OnModel(problem, theta), as_workers(workers), as_generator(rng)
    estimator = default_estimator(setting.average) if estimator is None else as_estimator(estimator)
    rule = estimator._rule(setting)
    pace = pace_of(setting, rule, episodes, steps)
    first = _blocks(setting, pace)
    threads = workers if isinstance(workers, int) else _threads(pace)
    if rule.coupling:
        waves = _coupled_blocks(setting, estimator, pace, generator, threads)
    else:
        seeds = seeds_for(generator, len(first) - 1)
        job = setting.start, rule, pace
        if isinstance(workers, Executor):
            tasks = [
                (problem, setting.theta, *job, seeds[a:b], first[a : b + 1])
                for a, b in shares(len(seeds), pace.steps)
            ]
            whole = np.concatenate(in_order(workers, _remote_blocks, tasks))
            waves = iter(np.split(whole, _wave_starts(setting, len(seeds))[1:]))
        else:
            waves = _sampled_blocks(setting, *job, seeds, first, threads)

    mean, stderr, total = _pooled(waves, np.diff(first) * (pace.scored if setting.average else 1.0))
    gradient, spread = (x[:-2].reshape(setting.table.shape) for x in (mean, stderr))
    return Estimate(gradient, spread, float(mean[-2]), float(stderr[-2]), total)


def _wave_starts(setting: OnModel, blocks: int) -> range:
    """Blocks are reduced a wave at a time, so that a large theta is not held once for each."""
    return range(0, blocks, max(4, 2**23 // setting.table.size))


def _sampled_blocks(
    setting: OnModel,
    start: FloatArray,
    rule: Rule,
    pace: Pace,
    seeds: Any,
    first: IntArray,
    threads: int,
) -> Iterator[FloatArray]:
    """Waves of rows: a block's sum of estimates, then its sum of returns and its steps."""
    starts = _wave_starts(setting, len(seeds))
    with _sampler(setting, start, "state" if rule.uses_returns else "pair", pace) as sampler:
        for a in starts:
            b = a + starts.step
            yield sampler.estimate(seeds[a:b], first[a : b + 1], threads, rule, pace.scored)


def _remote_blocks(
    problem: Problem,
    theta: FloatArray,
    start: FloatArray,
    rule: Rule,
    pace: Pace,
    seeds: Any,
    first: IntArray,
) -> FloatArray:
    waves = _sampled_blocks(OnModel(problem, theta), start, rule, pace, seeds, first, 1)
    return np.concatenate(list(waves))


def _coupled_blocks(
    setting: OnModel, estimator: Estimator, pace: Pace, rng: np.random.Generator, threads: int
) -> Iterator[FloatArray]:
    """The same for a baseline that needs every episode before it can weigh any."""
    first = _blocks(setting, pace)
    require_memory(
        24 * len(first) * setting.table.mask.size, "A baseline that couples the episodes"
    )
    episodes = _trajectories(setting, pace, rng, threads)
    require_memory(36 * len(episodes.actions), "A baseline that couples the episodes")
    blocks = np.repeat(np.arange(len(first) - 1), np.diff(first))
    sums = recorded_sums(estimator._rule(setting), setting.table, setting.theta, episodes, blocks)
    totals = [np.bincount(blocks, x) for x in (episodes.returns(), episodes.lengths)]
    yield np.column_stack([sums, *totals])


def _pooled(waves: Iterator[FloatArray], sizes: FloatArray) -> tuple[FloatArray, FloatArray, int]:
    """The mean and its standard error, from the sums of blocks of these sizes; and the steps."""
    done, steps, count = 0, 0, 0.0
    mean: Any = 0.0
    squares: Any = 0.0
    for wave in waves:
        size = sizes[done : done + len(wave), None]
        steps += int(wave[:, -1].sum())
        own = wave.sum(0) / size.sum()
        wave -= size * own
        share = size.sum() / (count + size.sum())
        squares = (
            squares
            + np.einsum("bk,bk,b->k", wave, wave, 1 / size[:, 0])
            + (own - mean) ** 2 * (count * share)
        )
        mean = mean + (own - mean) * share
        done, count = done + len(wave), count + size.sum()
    return mean, np.sqrt(squares / ((done - 1) * count or np.nan)), steps
