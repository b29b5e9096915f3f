"""The terms of a second moment that pair one step's score with another's, for any policy."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from fastpg.arrays import FloatArray
from fastpg.model.sparse import is_sparse
from fastpg.moments.decomposition import Decomposition, Weights
from fastpg.resources import require_memory


class GeneralMoments:
    """Carries m and x for every entry of theta, as (n, K) matrices."""

    def __init__(self, decomposition: Decomposition) -> None:
        self.decomposition, self.timeline = decomposition, decomposition.timeline
        self.model, self.size = decomposition.setting.model, decomposition.setting.table.size

    @cached_property
    def psi(self) -> Any:
        """The scores of every choice and action, as (choices·A, K)."""
        require_memory(
            64 * self.model.n * self.size, f"The exact variance of {self.size:,} entries"
        )
        A = self.model.actions
        psi = self.decomposition.scores[(self.timeline.seen[:, None] * A + np.arange(A)).ravel()]
        return psi.toarray() if is_sparse(psi) and np.prod(psi.shape) < 1e5 else psi

    def _scored(self, weight: FloatArray, by_pair: bool = False) -> Any:
        """Σ weight·ψ in each state (n, K), or in each pair (n·A, K)."""
        A, n, psi = self.model.actions, self.model.n, self.psi
        if isinstance(psi, np.ndarray):
            terms = weight[:, :, None] * psi.reshape(*weight.shape, -1)
            if self.model.noisy:
                terms = np.add.reduceat(terms, self.model.observation_matrix.start[:-1])
            return terms.reshape(n * A, -1) if by_pair else terms.sum(1)
        rows = self.timeline.state[:, None] * A + np.arange(A)
        gather = scipy.sparse.csc_array(
            (weight.ravel(), rows.ravel() // (1 if by_pair else A), np.arange(weight.size + 1)),
            (n * A if by_pair else n, weight.size),
        )
        return gather.tocsr() @ psi

    def _sent(self, weight: FloatArray, by_outcome: FloatArray | None = None) -> Any:
        """Σ weight·ψ·Pr(s′|s, a), or by_outcome in its place, as (n, K)."""
        outcomes = self.model.outcomes
        outcomes = outcomes if by_outcome is None else outcomes.with_values(by_outcome)
        return (outcomes.csr.T @ self._scored(weight, True))[:-1]

    def _settled(
        self, source: Any, carried: Any, discount: float, transposed: bool = False
    ) -> FloatArray:
        """One step of a sweep, or the fixed point that stands for all of them."""
        timeline = self.timeline
        if timeline.horizon:
            flows = timeline.transitions.T if transposed else timeline.transitions
            return np.asarray(discount * (flows @ carried) + source)
        if self.size > self.model.n / 2 > 16:
            inverse = timeline.system.inverse(discount)
            return (inverse.T if transposed else inverse) @ source
        dense = source.toarray() if is_sparse(source) else source
        return timeline.system.solve(dense, discount, transposed)

    def second_moment(self, weights: Weights, outer: bool = False) -> FloatArray:
        """E[ĝ²] for each entry, or E[ĝ·ĝᵀ]."""
        decomposition, timeline, psi = self.decomposition, self.timeline, self.psi

        def product(a: Any, b: Any) -> Any:
            return a.T @ b if outer else np.asarray((a * b).sum(0)).ravel()

        total: Any = 0.0
        m = x = np.zeros((self.model.n, self.size))
        for t in reversed(range(timeline.steps)):
            drift, noise = (
                timeline.chance * decomposition.centred_td[t],
                decomposition.noise.by_outcome[t],
            )
            m_now = self._settled(self._scored(drift), m, decomposition.weight)
            m = m if timeline.horizon else m_now
            flows = timeline.flows(timeline.by_state(drift))
            flows = flows + timeline.flows(timeline.system.action_probabilities, noise)
            source = weights.coupling * (flows @ m) + self._scored(weights.cross_source[t])
            x_now = self._settled(source, x, weights.cross_discount)
            x = x if timeline.horizon else x_now
            sent = self._sent(weights.by_mean[t]) + self._sent(weights.by_noise[t], noise)
            total = total + product(sent, m) + product(self._sent(weights.by_cross[t]), x)
            m, x = m_now, x_now
        own = product(psi * weights.own.sum(0).reshape(-1, 1), psi)
        return np.asarray(own + total + total.T)

    def baseline_cross_term(self, visits: FloatArray, later: float, earlier: float) -> FloatArray:
        """For each state, how its steps' scores vary with the mean terms of the other steps.

        A step counts as `visits`, and one k steps away as later^k or earlier^k times that.
        """
        timeline, n = self.timeline, self.model.n
        mass = self.decomposition.chosen(visits) * timeline.chance
        drifts = [
            self._scored(timeline.chance * centred_td)
            for centred_td in self.decomposition.centred_td
        ]
        baseline_cross_term, m, z = np.zeros(n), np.zeros((n, self.size)), np.zeros((n, self.size))
        for t in reversed(range(timeline.steps)):
            m_now = self._settled(drifts[t], m, later)
            ahead = timeline.system.ahead(m if timeline.horizon else m_now).reshape(-1, self.size)
            by_pair = np.asarray((self._scored(mass[t], True) * ahead).sum(1))
            baseline_cross_term += later * by_pair.reshape(n, -1).sum(1)
            m = m_now
        for t in range(timeline.steps if earlier else 0):
            z_next = self._settled(earlier * self._sent(mass[t]), z, earlier, True)
            baseline_cross_term += np.asarray(
                (drifts[t] * (z if timeline.horizon else z_next)).sum(1)
            ).ravel()
            z = z_next
        return baseline_cross_term
