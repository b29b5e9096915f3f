"""The best that any policy can do: policy iteration, or backward induction."""

from dataclasses import dataclass

import numpy as np

from fastpg._kernels import tables
from fastpg.arguments import as_instance
from fastpg.arrays import BoolArray, FloatArray, IntArray
from fastpg.errors import ModelError, UnderflowError
from fastpg.model.criteria import AverageReward, Criterion, Discounted, FiniteHorizon, as_criterion
from fastpg.model.graphs import recurrent_classes, steps_to
from fastpg.model.mdp import MDP
from fastpg.model.policies import PolicyTable, TabularSoftmax
from fastpg.model.restricted import RestrictedMDP, reachable_part, valued_part
from fastpg.model.sparse import Sparse
from fastpg.resources import require_memory
from fastpg.solvers.choice import SolverChoice
from fastpg.solvers.compiled import CompiledProblem
from fastpg.solvers.ladder import Wanted
from fastpg.solvers.refinement import Refinement
from fastpg.solvers.system import PolicySystem

TIE = 1e-13  # an improvement below this share of the values is rounding


@dataclass(frozen=True, eq=False, repr=False)
class Optimum:
    """The best `objective`, with its values `v` and `actions`: (S,), or (horizon, S).

    v is differential under average reward, and nan where no value exists.
    """

    objective: float
    v: FloatArray
    actions: IntArray

    def __repr__(self) -> str:
        return f"Optimum(objective={self.objective:.10g})"


def optimal(mdp: MDP, criterion: Criterion) -> Optimum:
    """The optimum over all policies that see the state; at γ = 1, over those that end episodes."""
    mdp, criterion = (
        as_instance("mdp", mdp, MDP, "an MDP, such as problem.mdp"),
        as_criterion(criterion),
    )
    if isinstance(criterion, AverageReward) or criterion.gamma == 1:
        reachable_part(mdp, criterion)
    model = valued_part(mdp, criterion)
    if isinstance(criterion, FiniteHorizon):
        v, actions = _backward_induction(model, criterion)
        worth = v[0]
    else:
        model, (worth, v, actions) = _stationary_optimum(model, criterion)
    chosen = np.broadcast_to(mdp.available.argmax(1), (*v.shape[:-1], mdp.n_states)).copy()
    chosen[..., model.states] = actions
    return Optimum(float(mdp.start[model.states] @ worth), model.expand_values(v), chosen)


def _backward_induction(
    model: RestrictedMDP, criterion: FiniteHorizon
) -> tuple[FloatArray, IntArray]:
    horizon, outcomes = criterion.horizon, model.outcomes
    require_memory(40 * horizon * model.mdp.n_states, f"A policy for each of {horizon:,} steps")
    v, actions = np.zeros((horizon + 1, model.n + 1)), np.zeros((horizon, model.n), np.int64)
    stride = max(1, int(2e7 / len(outcomes.value)))  # Ctrl-C is heard between calls
    for last in range(horizon, 0, -stride):
        first = max(last - stride, 0)
        tables.back_up(
            outcomes.start, outcomes.column, outcomes.value, model.reward, criterion.gamma,
            v[first : last + 1], actions[first:last],
        )  # fmt: skip
    return v[:-1, :-1], actions


class _PayingLoopError(Exception):
    """Its argument marks the states from which a policy never ends, and gains by that."""


def _solvers(model: RestrictedMDP, criterion: Criterion) -> SolverChoice:
    model.observation_matrix, model.noisy = Sparse.one_hot(np.arange(model.n), model.n), False
    return SolverChoice(
        CompiledProblem(model, criterion, PolicyTable(TabularSoftmax(), model.available), 0.0)
    )


def _stationary_optimum(
    model: RestrictedMDP, criterion: Criterion
) -> tuple[RestrictedMDP, tuple[FloatArray, FloatArray, IntArray]]:
    """The states whose optimum exists, and their worth, values and actions."""
    solvers, uniform = _solvers(model, criterion), model.available / model.available.sum(1)[:, None]
    try:
        try:
            worth, v, pi = _policy_iteration(solvers, uniform)
        except UnderflowError:
            # Some policy on the way takes longer than float64 counts. A discount cuts that short.
            pi = _policy_iteration(_solvers(model, Discounted(1 - 1e-8)), uniform)[2]
            if model.ends:
                pi = np.where(_endless(model, pi)[:, None], uniform, pi)
            worth, v, pi = _policy_iteration(solvers, pi)
    except UnderflowError:
        raise ModelError("The values of near-optimal policies overflow. Use gamma < 1.") from None
    except _PayingLoopError as loop:
        bounded = steps_to(model.successors[0], np.append(loop.args[0], False))[:-1] < 0
        if model.mdp.start[model.states[~bounded]].any():
            raise ModelError(
                f"The optimum is unbounded: from {model.name(loop.args[0])} a policy can go round "
                "a loop that pays, for ever. Use gamma < 1, FiniteHorizon or AverageReward."
            ) from None
        keep = model.mask(bounded)
        return _stationary_optimum(
            RestrictedMDP(model.mdp, keep, keep / max(keep.sum(), 1)), criterion
        )
    return model, (worth, v, _deterministic(solvers.compiled, pi))


def _policy_iteration(
    solvers: SolverChoice, pi: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Each state's worth and value, and the best policy.

    A state changes only for a strict gain. So at γ = 1, a policy that ends can lead to one that
    never does only through a loop that pays.
    """
    compiled, model = solvers.compiled, solvers.compiled.model
    barred, sure = np.where(model.available, 0, -np.inf), np.arange(model.actions)
    seen, precisely = set(), False
    while True:
        reward = np.einsum("sa,sa->s", pi, model.reward)
        try:
            with np.errstate(all="ignore"):
                worth, v, gains = _evaluate(solvers, pi, reward, precisely)
        except UnderflowError:
            if compiled.gamma == 1 and not compiled.class_count and _endless(model, pi).any():
                raise _PayingLoopError(_endless(model, pi)) from None
            raise
        gains += barred
        seen.add(hash(pi.tobytes()))
        following = np.where(gains.max(1, keepdims=True) > 0, gains.argmax(1)[:, None] == sure, pi)
        if hash(following.tobytes()) not in seen:  # only rounding can make it cycle
            pi = following
        elif precisely or np.abs(v).max() <= 300 * np.abs(reward).max():
            return worth, v, pi
        else:  # values this large hide small advantages
            seen, precisely = set(), True


def _evaluate(
    solvers: SolverChoice, pi: FloatArray, reward: FloatArray, precisely: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Each state's worth and value, and by how much each action beats the policy and rounding."""
    compiled, model = solvers.compiled, solvers.compiled.model
    classes = recurrent_classes(_graph(model, pi)) if compiled.class_count else None
    system = PolicySystem(solvers, probabilities=pi, classes=classes)
    v = system.deviation(reward) if compiled.class_count else system.solve(reward, compiled.gamma)
    # Under average reward, what is paid on the way into a class must not hide what is paid in it.
    lasting = system.recurrent if compiled.class_count else slice(None)
    if precisely:
        refined = Refinement(system, Wanted.DETAILS).solution()
        v = refined.v
        gains = refined.advantage - TIE * (abs(reward[lasting]).max() + TIE * abs(v[lasting]).max())
    else:
        q = model.reward + compiled.gamma * system.ahead(v)
        # Elimination keeps each value's own digits, so it can rank actions far from any reward.
        scale = np.abs(v[lasting]).max() if system.solver.iterative or compiled.class_count else 0
        noise = TIE * (np.abs(q) + np.abs(model.reward) + scale)
        gains = q - noise - np.einsum("sa,sa->s", pi, q + noise)[:, None]
    if not np.isfinite(gains).all():
        raise UnderflowError
    if not compiled.class_count:
        return v, v, gains
    # The gain comes first, and the differential value only ranks the actions that keep it.
    gain = system.limit(reward)
    prospect = np.where(model.available, system.ahead(gain) - gain[:, None], -np.inf)
    tie = 10 * TIE * system.class_sums(system.stationary * np.abs(reward)).max()
    if prospect.max() > tie:
        return gain, v, prospect - tie
    return gain, v, np.where(prospect < -tie, -np.inf, gains)


def _steps_to_end(model: RestrictedMDP, pi: FloatArray) -> IntArray:
    return steps_to(_graph(model, pi), np.arange(model.n + 1) == model.n)


def _endless(model: RestrictedMDP, pi: FloatArray) -> BoolArray:
    return _steps_to_end(model, pi)[:-1] < 0


def _graph(model: RestrictedMDP, pi: FloatArray) -> Sparse:
    """Where each state can lead under this policy."""
    taken = model.outcomes.filtered(np.repeat(pi.ravel() > 0, model.outcomes.lengths))
    return Sparse(taken.start[:: model.actions], taken.column, taken.value, model.n + 1)


def _deterministic(compiled: CompiledProblem, pi: FloatArray) -> IntArray:
    """Where all actions tie, any will do; but at γ = 1 it must lead towards the end."""
    model, outcomes = compiled.model, compiled.model.outcomes
    if compiled.gamma < 1 or compiled.class_count or (pi.max(1) == 1).all():
        return pi.argmax(1)
    steps = _steps_to_end(model, pi)
    nearest = np.full(pi.size, np.inf)
    np.minimum.at(nearest, outcomes.row_of_entries(), steps[outcomes.column])
    return np.where(pi > 0, nearest.reshape(pi.shape), np.inf).argmin(1)
