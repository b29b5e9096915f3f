"""The Fisher matrix, the Hessian, the natural gradient and the compatible critic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastpg.arguments import as_instance, as_number
from fastpg.arrays import BoolArray, FloatArray, sums_by
from fastpg.errors import ModelError, warn_of_accuracy
from fastpg.exact.evaluation import Evaluation
from fastpg.model.policies import PolicyTable, entropy_rewards
from fastpg.model.scores import centred, score_matrix
from fastpg.solvers.timeline import Timeline

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


@dataclass(frozen=True, eq=False, repr=False)
class CompatibleCritic:
    """f(o, a) = weights·ψ(o, a): the `weights`, the table f, and the gradient Σ d ∇π f."""

    weights: FloatArray
    advantage: FloatArray
    gradient: FloatArray

    def __repr__(self) -> str:
        size = np.abs(self.advantage).max()
        return f"CompatibleCritic({self.weights.size:,} weights, max|advantage|={size:.4g})"


def as_evaluation(evaluation: object, *, one_class: str = "") -> Evaluation:
    evaluation = as_instance("evaluation", evaluation, Evaluation, "a result of problem.evaluate")
    if evaluation._batch:
        raise ModelError("evaluation is of a batch, and this call takes that of one theta.")
    classes = evaluation.problem._solvers.compiled.class_count
    if one_class and classes > 1:
        raise ModelError(
            f"{one_class} needs one recurrent class, but this model can reach {classes}: the "
            "gradient then has a part that the Fisher matrix cannot see. Use Discounted."
        )
    return evaluation


def _symmetric(
    table: PolicyTable, product: Callable[[FloatArray], FloatArray]
) -> "LinearOperator[Any]":
    from scipy.sparse.linalg import LinearOperator

    def flat(x: Any) -> FloatArray:
        by_logit = product(table.logits(np.asarray(x, np.float64).ravel()))
        return table.pull_back(by_logit).ravel()

    return LinearOperator((table.size, table.size), flat, flat, dtype=np.float64)


def cell_mass(evaluation: Evaluation) -> FloatArray:
    """Σ_s d(s)·Pr(o|s)·π(a|o)."""
    observation_matrix = evaluation.problem.mdp._sight
    seen = sums_by(
        observation_matrix.column,
        observation_matrix.value * np.repeat(evaluation.occupancy, observation_matrix.lengths),
        observation_matrix.width,
    )
    return seen[:, None] * evaluation.probabilities


def fisher(evaluation: Evaluation) -> "LinearOperator[Any]":
    """F = Σ d(s)·Pr(o|s)·π(a|o)·ψψᵀ, on flattened theta, with d the occupancy."""
    mass, pi = cell_mass(as_evaluation(evaluation)), evaluation.probabilities.copy()
    return _symmetric(evaluation.problem._table, lambda logits: mass * centred(pi, logits))


def hessian(evaluation: Evaluation) -> "LinearOperator[Any]":
    """∇²J, on flattened theta. Each product costs two solves with one factorisation."""
    return _symmetric(as_evaluation(evaluation).problem._table, _Hessian(evaluation))


class _Hessian:
    """Differentiates Σ_t d_t·π·advantage_t along a change of the logits."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.system = system = evaluation._system
        self.timeline = timeline = Timeline(system)
        self.compiled, model = system.compiled, system.model
        self.pi = system.pi[timeline.seen]
        bonus = entropy_rewards(self.compiled.table, evaluation.theta, self.compiled.entropy)
        if self.compiled.horizon:
            advantage = np.empty((timeline.steps, model.n, model.actions))
            system.space().sweep(advantage)
            self.d = timeline.forward(model.start, self.compiled.gamma)
        else:
            advantage, self.d = _without_entropy(evaluation)[None], evaluation._solution.occupancy
        self.advantage = centred(self.pi, advantage[:, timeline.state] + bonus[timeline.seen])
        if self.compiled.recurrent is not None and not system.recurrent.all():
            # A transient state's choice matters only through the gain that it leads to.
            self.transient = ~system.recurrent
            self.visits = (system.deviation(model.start, True) * self.transient)[None]
            gain = system.limit(timeline.mean(model.reward[timeline.state] + bonus[timeline.seen]))
            self.prospect = centred(self.pi, system.ahead(gain)[None, timeline.state])
            self.prospect *= self.transient[timeline.state, None]

    def __call__(self, logits: FloatArray) -> FloatArray:
        system, timeline, gamma = self.system, self.timeline, self.compiled.gamma
        score = centred(self.pi, logits[timeline.seen])
        choice = timeline.by_state(timeline.chance * score)
        source = timeline.mean(score * self.advantage)
        moved = timeline.arrivals(self.d[:, :, None] * choice)
        total: Any = 0.0
        if not self.compiled.class_count:
            # Where nothing ends, a constant in v changes nothing and d keeps its sum. Near γ = 1
            # rounding would swamp both.
            fixed = not (self.compiled.horizon or system.model.ends)
            share = self.d / self.d.sum() if fixed else 0
            v = timeline.later(timeline.backward(source - np.sum(share * source), gamma))
            d = timeline.forward(0, gamma, gamma * moved)
            d = d - share * d.sum()
        else:
            v, d = system.deviation(source[0])[None], system.deviation(moved[0], True)[None]
            if not system.recurrent.all():
                moved = timeline.arrivals(self.visits[:, :, None] * choice)[0]
                d += system.limit(moved, True)
                visits = system.deviation(moved, True) * self.transient
                gain = system.limit(source[0]) + system.deviation(
                    timeline.mean(score * self.prospect)[0]
                )
                q = system.ahead(gain)[None, timeline.state]
                total = self._terms(score, self.visits, visits[None], self.prospect, q)
        q = gamma * timeline.ahead(v)[:, timeline.state] - self.compiled.entropy * score
        return timeline.by_observation(total + self._terms(score, self.d, d, self.advantage, q))

    def _terms(
        self,
        score: FloatArray,
        d: FloatArray,
        d_change: FloatArray,
        advantage: FloatArray,
        q_change: FloatArray,
    ) -> FloatArray:
        state = self.timeline.state
        change = centred(self.pi, q_change + score * advantage)
        terms = d_change[:, state, None] * advantage + d[:, state, None] * change
        return self.timeline.chance * terms.sum(0)


def _without_entropy(evaluation: Evaluation) -> FloatArray:
    """The advantage (n, A), averaged over time, less the entropy that the step itself pays."""
    compiled = evaluation.problem._solvers.compiled
    advantage = evaluation._solution.advantage[0]
    if not compiled.entropy:
        return advantage
    bonus = entropy_rewards(compiled.table, evaluation.theta, compiled.entropy)
    return advantage - compiled.model.observation_matrix.csr @ bonus


def observed_advantage(evaluation: Evaluation) -> tuple[FloatArray, BoolArray]:
    """E[advantage | o, a] under the occupancy, and where (o, a) can occur; it is 0 elsewhere."""
    compiled = evaluation.problem._solvers.compiled
    model, table, d = compiled.model, compiled.table, evaluation._solution.occupancy[0]
    if compiled.gamma and not compiled.horizon and model.start.any():
        d = np.maximum(d, 1e-290)  # every state of the chain is visited, even if that underflows
    state, seen = model.observation_matrix.row_of_entries(), model.observation_matrix.column
    weight = model.observation_matrix.value * d[state]
    total = sums_by(seen, weight, table.observations)
    mean = np.zeros(table.mask.shape)
    np.add.at(
        mean,
        seen,
        (weight / np.where(total, total, 1)[seen])[:, None] * _without_entropy(evaluation)[state],
    )
    mean += entropy_rewards(table, evaluation.theta, compiled.entropy) * (total > 0)[:, None]
    return centred(evaluation.probabilities, mean) * table.mask, table.mask & (total > 0)[:, None]


def natural_gradient(evaluation: Evaluation, damping: float = 0.0) -> FloatArray:
    """The minimum-norm x with (F + damping·I) x = ∇J, shaped like theta."""
    evaluation = as_evaluation(evaluation, one_class="natural_gradient")
    damping = as_number("damping", damping, 0)
    x, resolved = fit_scores(
        evaluation, cell_mass(evaluation), *observed_advantage(evaluation), damping
    )
    if not resolved:
        warn_of_accuracy(
            "The natural gradient is not determined to ten digits: some of its directions depend "
            "only on actions that are too rare for float64, or it did not converge. Add damping."
        )
    return x


def fit_scores(
    evaluation: Evaluation,
    mass: FloatArray,
    target: FloatArray,
    occurs: BoolArray,
    damping: float = 0.0,
) -> tuple[FloatArray, bool]:
    """The least x that minimises Σ mass·(x·ψ − target)² + damping·‖x‖², for a centred target.

    Also returns whether float64 resolved it.
    """
    table = evaluation.problem._table
    if table.features is None:
        kept = mass / (mass + damping) if damping else table.mask * 1.0
        total = kept.sum(1, keepdims=True)
        mean = np.sum(kept * target, 1, keepdims=True) / np.where(total, total, 1)
        return kept * (target - mean), True
    scores, rank = score_matrix(table, evaluation.probabilities), 0
    if not damping and mass.min(where=occurs, initial=np.inf) < 1e-6 * mass.max():
        # Rare pairs would be lost to rounding. But a fit that is exact is so under any weights.
        x, rank, miss = _least_squares(scores, occurs.astype(np.float64), target, 0)
        if miss <= 1e-11 * np.abs(target).max():
            return x, True
    x, seen_rank, _ = _least_squares(scores, mass, target, damping)
    return x, seen_rank >= rank


def _least_squares(
    scores: Any, mass: FloatArray, target: FloatArray, damping: float
) -> tuple[FloatArray, int, float]:
    """The fit, the rank that it resolved (0 if unknown, −1 on failure), and its worst miss."""
    root = np.sqrt(mass).reshape(-1, 1)
    design, wanted = scores * root, root[:, 0] * target.ravel()
    is_dense = isinstance(design, np.ndarray)
    if min(design.shape) <= 1500 and (is_dense or np.prod(design.shape) <= 4e6):
        design, size = design if is_dense else design.toarray(), design.shape[1]
        if damping:
            u, sizes, vt = np.linalg.svd(design, full_matrices=False)
            x, rank = (wanted @ u * sizes / (sizes**2 + damping)) @ vt, size
        else:
            x, _, rank, _ = np.linalg.lstsq(design, wanted, rcond=1e-13)
    else:
        from scipy.sparse.linalg import lsmr

        x, reason, *_ = lsmr(design, wanted, damping**0.5, 1e-15, 1e-15, 1e14, 20_000)
        rank = -(reason in (3, 6, 7))
    return x, int(rank), float(np.abs(design @ x - wanted).max())


def critic_with(evaluation: Evaluation, weights: FloatArray) -> CompatibleCritic:
    table = evaluation.problem._table
    advantage = centred(evaluation.probabilities, table.logits(weights)) * table.mask
    return CompatibleCritic(weights, advantage, table.pull_back(cell_mass(evaluation) * advantage))
