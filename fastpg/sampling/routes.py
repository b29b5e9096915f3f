"""The two ways to sum the terms of a second moment that pair one step's score with another's."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from fastpg._kernels import tables
from fastpg.arguments import FloatArray, require_memory
from fastpg.exact import scores
from fastpg.model.sparse import is_sparse
from fastpg.sampling.centred import Centred, Weights


class Route:
    """Carries m and x for every entry of theta, as (n, K) matrices."""

    def __init__(self, centred: Centred) -> None:
        self.centred, self.timeline = centred, centred.timeline
        self.chain, self.size = centred.setting.chain, centred.setting.table.size

    @cached_property
    def psi(self) -> Any:
        """The scores of every choice and action, as (choices·A, K)."""
        require_memory(
            64 * self.chain.n * self.size, f"The exact variance of {self.size:,} entries"
        )
        A = self.chain.actions
        psi = self.centred.scores[(self.timeline.seen[:, None] * A + np.arange(A)).ravel()]
        return psi.toarray() if is_sparse(psi) and np.prod(psi.shape) < 1e5 else psi

    def _scored(self, weight: FloatArray, by_pair: bool = False) -> Any:
        """Σ weight·ψ in each state (n, K), or in each pair (n·A, K)."""
        A, n, psi = self.chain.actions, self.chain.n, self.psi
        if isinstance(psi, np.ndarray):
            terms = weight[:, :, None] * psi.reshape(*weight.shape, -1)
            if self.chain.noisy:
                terms = np.add.reduceat(terms, self.chain.sight.start[:-1])
            return terms.reshape(n * A, -1) if by_pair else terms.sum(1)
        rows = self.timeline.state[:, None] * A + np.arange(A)
        gather = scipy.sparse.csc_array(
            (weight.ravel(), rows.ravel() // (1 if by_pair else A), np.arange(weight.size + 1)),
            (n * A if by_pair else n, weight.size),
        )
        return gather.tocsr() @ psi

    def _sent(self, weight: FloatArray, by_outcome: FloatArray | None = None) -> Any:
        """Σ weight·ψ·Pr(s′|s, a), or by_outcome in its place, as (n, K)."""
        outcomes = self.chain.outcomes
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
        if self.size > self.chain.n / 2 > 16:
            inverse = timeline.inverse(discount)
            return (inverse.T if transposed else inverse) @ source
        dense = source.toarray() if is_sparse(source) else source
        return timeline.dynamics.solve(dense, discount, transposed)

    def second_moment(self, weights: Weights, outer: bool = False) -> FloatArray:
        """E[ĝ²] for each entry, or E[ĝ·ĝᵀ]."""
        centred, timeline, psi = self.centred, self.timeline, self.psi

        def product(a: Any, b: Any) -> Any:
            return a.T @ b if outer else np.asarray((a * b).sum(0)).ravel()

        total: Any = 0.0
        m = x = np.zeros((self.chain.n, self.size))
        for t in reversed(range(timeline.steps)):
            drift = timeline.chance * centred.surprise[t]
            m_now = self._settled(self._scored(drift), m, centred.weight)
            m = m if timeline.horizon else m_now
            flows = timeline.flows(timeline.by_state(drift))
            flows = flows + timeline.flows(timeline.dynamics.choice, centred.noise.by_outcome[t])
            source = weights.coupling * (flows @ m) + self._scored(weights.cross_source[t])
            x_now = self._settled(source, x, weights.cross_discount)
            x = x if timeline.horizon else x_now
            sent = self._sent(weights.by_mean[t]) + self._sent(
                weights.by_noise[t], centred.noise.by_outcome[t]
            )
            total = total + product(sent, m) + product(self._sent(weights.by_cross[t]), x)
            m, x = m_now, x_now
        own = product(psi * weights.own.sum(0).reshape(-1, 1), psi)
        return np.asarray(own + total + total.T)

    def pull(self, visits: FloatArray, later: float, earlier: float) -> FloatArray:
        """For each state, how its steps' scores vary with the mean terms of the other steps.

        A step counts as `visits`, and one k steps away as later^k or earlier^k times that.
        """
        timeline, n = self.timeline, self.chain.n
        mass = self.centred.chosen(visits) * timeline.chance
        drifts = [self._scored(timeline.chance * surprise) for surprise in self.centred.surprise]
        pull, m, z = np.zeros(n), np.zeros((n, self.size)), np.zeros((n, self.size))
        for t in reversed(range(timeline.steps)):
            m_now = self._settled(drifts[t], m, later)
            ahead = timeline.dynamics.ahead(m if timeline.horizon else m_now).reshape(-1, self.size)
            by_pair = np.asarray((self._scored(mass[t], True) * ahead).sum(1))
            pull += later * by_pair.reshape(n, -1).sum(1)
            m = m_now
        for t in range(timeline.steps if earlier else 0):
            z_next = self._settled(earlier * self._sent(mass[t]), z, earlier, True)
            pull += np.asarray((drifts[t] * (z if timeline.horizon else z_next)).sum(1)).ravel()
            z = z_next
        return pull


class RoundTrips(Route):
    """For a table of logits, in O(n³ + n²·A).

    A score lives in its own state's block of theta, so it meets m′ and x′ only through the
    chance of coming back to that state.
    """

    @cached_property
    def _complement(self) -> FloatArray:
        """1 − π, without cancellation."""
        pi = self.timeline.chance
        before = np.cumsum(pi, 1)
        after = np.cumsum(pi[:, ::-1], 1)[:, ::-1]
        return np.pad(before[:, :-1], ((0, 0), (1, 0))) + np.pad(after[:, 1:], ((0, 0), (0, 1)))

    def _score(self, weight: FloatArray, power: int = 1) -> FloatArray:
        """Σ_a weight(s, a)·ψ(s, a)^power, as (n, A)."""
        pi = self.timeline.chance
        top = pi.argmax(1)[:, None] == np.arange(pi.shape[1])
        rest = (weight * ~top).sum(1, keepdims=True)
        others = np.where(top, rest, rest - weight + (weight * top).sum(1, keepdims=True))
        return weight * self._complement**power + others * (-pi) ** power

    def _back(self, visits: FloatArray, by_outcome: FloatArray | None = None) -> FloatArray:
        outcomes = self.chain.outcomes
        value = outcomes.value if by_outcome is None else by_outcome
        back = np.ascontiguousarray(visits.T)
        return tables.round_trips(outcomes.start, outcomes.column, value, back)

    def second_moment(self, weights: Weights, outer: bool = False) -> FloatArray:
        if outer or self.timeline.horizon:
            return super().second_moment(weights, outer)
        centred, timeline = self.centred, self.timeline
        own, by_mean, by_noise, by_cross, source = (x[0] for x in weights[:5])
        drift = timeline.chance * centred.surprise[0]
        visits, noise = timeline.inverse(centred.weight), centred.noise.by_outcome[0]
        through_mean = by_mean * self._back(visits) + by_noise * self._back(visits, noise)
        total = self._score(own, 2)
        if weights.cross_discount:
            crossing = timeline.inverse(weights.cross_discount)
            flows = timeline.flows(drift) + timeline.flows(timeline.chance, noise)
            through_mean += weights.coupling * by_cross * self._back(crossing @ (flows @ visits))
            total += 2 * self._score(by_cross * self._back(crossing)) * self._score(source)
        return self.chain.expand(
            total + 2 * self._score(through_mean) * self._score(drift), 0
        ).ravel()

    def pull(self, visits: FloatArray, later: float, earlier: float) -> FloatArray:
        timeline, pi = self.timeline, self.timeline.chance
        surprise = self.centred.surprise
        if not timeline.horizon:
            back = sum(c * self._back(timeline.inverse(c)) for c in (later, earlier) if c)
            return visits[0] * np.sum(self._score(pi * back) * self._score(pi * surprise[0]), 1)
        lags = np.arange(1.0, timeline.horizon)
        weights = later**lags + earlier**lags
        back = timeline.return_chances(weights)
        back = pi**2 * scores.centred(pi, back * weights[: len(back), None, None])
        # Σ_t Σ_k visits_t·back_k·surprise_{t+k+1}, of which the first two make a convolution.
        length = 2 ** (timeline.horizon + len(back)).bit_length()
        require_memory(40 * length * pi.size, "The optimal baseline")
        spectrum = np.fft.rfft(back, length, 0) * np.fft.rfft(visits, length, 0)[:, :, None]
        met = np.fft.irfft(spectrum, length, 0)[: timeline.horizon - 1]
        return np.einsum("tsa,tsa->s", met, scores.centred(pi, surprise[1:]))


def route_for(centred: Centred) -> Route:
    setting = centred.setting
    tabular = setting.table.features is None and setting.problem.mdp._sees_states
    return (RoundTrips if tabular else Route)(centred)
