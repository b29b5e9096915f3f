"""Applying an estimator to stored episodes."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastpg._kernels import sampling, tables
from fastpg.arguments import as_floats
from fastpg.arrays import FloatArray
from fastpg.errors import ModelError
from fastpg.model.policies import LinearSoftmax, PolicyTable, as_policy, log_probabilities
from fastpg.moments.rule import Rule
from fastpg.moments.setting import check_finite_table
from fastpg.sampling.trajectories import Trajectories


class OnRecordings:
    """Episodes with no model. Tables are indexed by state if the episodes have states."""

    gain = 0.0
    never_ends = False  # every recording does

    def __init__(self, table: PolicyTable, trajectories: Trajectories, gamma: float) -> None:
        self.table, self.gamma, self.average = table, gamma, trajectories._continuing
        self.trajectories = trajectories
        if self.average:
            self.gain = float(trajectories.rewards.mean())

    def values(self, word: str) -> Any:
        raise ModelError(f'"{word}" needs a model. For recorded episodes, pass an array instead.')

    def action_values(self) -> Any:
        return self.values("exact")

    def optimal(self, _find: object) -> Any:
        return self.values("optimal")

    def read(self, name: str, table: FloatArray, by_action: bool = False) -> FloatArray:
        episodes = self.trajectories
        shape = (max(episodes._n_states, 1), self.table.actions)[: 1 + by_action]
        timed = table.ndim == len(shape) + 1
        table = np.full(shape, table) if table.ndim == 0 else table
        table = table if timed else table[None]
        if (
            table.ndim != len(shape) + 1
            or table.shape[1] < shape[0]
            or table.shape[2:] != shape[1:]
            or (timed and len(table) < max(episodes.lengths.max(), 1))
        ):
            raise ModelError(
                f"{name} has shape {table.shape[not timed :]}, but these episodes need at least "
                f"{shape}, or {int(episodes.lengths.max()), *shape} with a time axis."
            )
        visited = np.bincount(episodes.states, minlength=table.shape[1]) > 0
        check_finite_table(name, table[:, visited])
        return table


def policy_for(policy: Any, theta: Any, episodes: Trajectories) -> tuple[PolicyTable, FloatArray]:
    """The policy's table and theta, checked against the episodes."""
    mask = episodes.available
    if mask is None:
        if not isinstance(as_policy(policy), LinearSoftmax):
            shape = as_floats("theta", theta).shape
        elif isinstance(policy._features, np.ndarray):
            shape = policy._features.shape[:2]
        else:
            raise ModelError(
                "Sparse features do not say how many actions there are: give the trajectories "
                "`available`."
            )
        if len(shape) != 2 or 0 in shape:
            raise ModelError(f"theta has shape {shape}, but a table of logits must be (O, A).")
        mask = np.ones(shape, bool)
    elif mask.ndim != 2 or not mask.size or not mask.any(1).all():
        raise ModelError("available must be (O, A), with an action for every observation.")
    table = PolicyTable(as_policy(policy), mask)
    check_within(table, episodes)
    return table, table.read(theta)


def check_within(table: PolicyTable, episodes: Trajectories) -> None:
    for name, count in [("observations", table.observations), ("actions", table.actions)]:
        column = getattr(episodes, name)
        if column.max(initial=0) >= count:
            i = int(column.argmax())
            raise ModelError(f"{name}[{i}] is {column[i]}, but the policy has {count} {name}.")
    if table.available is not None:
        allowed = table.mask[episodes.observations, episodes.actions]
        if not allowed.all():
            i = int(allowed.argmin())
            raise ModelError(
                f"actions[{i}] is {episodes.actions[i]}, which is not available there."
            )


def cell_weights(rule: Rule, A: int, size: int, episodes: Trajectories, cells: Any) -> FloatArray:
    """The total weight that the rule gives to each of `size` cells."""
    if rule.coupling == 2 and len(episodes) < 2:
        raise ModelError('The "leave_one_out" baseline needs at least 2 episodes.')
    keys = episodes.states if rule.uses_returns else episodes.states * A + episodes.actions
    count, scale = len(episodes), 1.0
    if rule.coupling:  # once it is known, the batch's mean is a baseline like any other
        means = tables.returns(episodes.lengths, episodes.rewards, rule.gamma)[1] / count
        scale = count / (count - 1) if rule.coupling == 2 else 1.0
        rule = replace(rule, coupling=0, baseline=means[:, None])
        keys = np.zeros(len(keys), np.int32)
    return scale * sampling.credit_recorded(
        rule,
        episodes.lengths,
        episodes.rewards,
        cells.astype(np.int32, copy=False),
        keys.astype(np.int32, copy=False),
        _bootstrap(rule, episodes),
        size,
    )


def recorded_sums(
    rule: Rule, table: PolicyTable, theta: FloatArray, episodes: Trajectories, blocks: Any = None
) -> FloatArray:
    """The sum of the episodes' estimates, as (1, size); or by block, given each episode's."""
    O, A = table.mask.shape
    cells, count = episodes.observations * A + episodes.actions, 1
    if blocks is not None:
        cells += np.repeat((blocks * O * A).astype(cells.dtype), episodes.lengths)
        count = blocks.max() + 1
    weights = cell_weights(rule, A, count * O * A, episodes, cells).reshape(count, O, A)
    pi = np.exp(log_probabilities(table, theta)) * table.mask
    by_logit = weights - pi * weights.sum(2, keepdims=True)
    return np.array([table.pull_back(block).ravel() for block in by_logit])


def _bootstrap(rule: Rule, episodes: Trajectories) -> FloatArray:
    """What follows each episode: the critic's value if it was cut short, and otherwise 0."""
    following, cut = np.zeros(len(episodes)), episodes.truncated
    if rule.bootstraps and rule.baseline is not None and cut.any():
        if episodes._final_states is None:
            raise ModelError(
                "A critic needs `final_observations` to go on from truncated episodes."
            )
        critic, last = rule.baseline, episodes._final_states[cut]
        if last.max() >= critic.shape[1] or not np.isfinite(critic[:, last]).all():
            raise ModelError("critic must have a finite value for each final observation.")
        times = episodes.lengths[cut] * (len(critic) > 1)
        following[cut] = critic[np.minimum(times, len(critic) - 1), last] * (times < len(critic))
    return following
