"""The same terms as in general.py, for a table of logits.

A score lives in its own state's block of theta, so it meets m′ and x′ only through the chance of
coming back to that state.
"""

import numpy as np

from fastpg._kernels import flows, moments
from fastpg.arrays import FloatArray
from fastpg.errors import TooLargeError
from fastpg.model import scores
from fastpg.model.sparse import Sparse, is_sparse
from fastpg.moments.decomposition import Decomposition, Weights
from fastpg.moments.general import GeneralMoments
from fastpg.resources import cpu_count, require_memory

MOST_WORK = 5e10  # for each step of a horizon, which is some seconds


class TabularMoments(GeneralMoments):
    """Without a horizon, in O(n³ + n²·A)."""

    def _score(self, weight: FloatArray, power: int = 1) -> FloatArray:
        return scores.weighted_scores(self.timeline.chance, weight, power)

    def _back(self, visits: FloatArray, by_outcome: FloatArray | None = None) -> FloatArray:
        outcomes = self.model.outcomes
        value = outcomes.value if by_outcome is None else by_outcome
        back = np.ascontiguousarray(visits.T)
        return flows.round_trips(outcomes.start, outcomes.column, value, back)

    def second_moment(self, weights: Weights, outer: bool = False) -> FloatArray:
        if outer:
            return super().second_moment(weights, outer)
        decomposition, timeline = self.decomposition, self.timeline
        own, by_mean, by_noise, by_cross, source = (x[0] for x in weights[:5])
        drift = timeline.chance * decomposition.centred_td[0]
        visits, noise = (
            timeline.system.inverse(decomposition.weight),
            decomposition.noise.by_outcome[0],
        )
        through_mean = by_mean * self._back(visits) + by_noise * self._back(visits, noise)
        total = self._score(own, 2)
        if weights.cross_discount:
            crossing = timeline.system.inverse(weights.cross_discount)
            flow_matrix = timeline.flows(drift) + timeline.flows(timeline.chance, noise)
            through_mean += (
                weights.coupling * by_cross * self._back(crossing @ (flow_matrix @ visits))
            )
            total += 2 * self._score(by_cross * self._back(crossing)) * self._score(source)
        return self.model.expand(
            total + 2 * self._score(through_mean) * self._score(drift), 0
        ).ravel()

    def baseline_cross_term(self, visits: FloatArray, later: float, earlier: float) -> FloatArray:
        pi, centred_td = self.timeline.chance, self.decomposition.centred_td[0]
        back = sum(c * self._back(self.timeline.system.inverse(c)) for c in (later, earlier) if c)
        return visits[0] * np.sum(self._score(pi * back) * self._score(pi * centred_td), 1)


class TabularHorizonMoments(GeneralMoments):
    """With a horizon, in memory that does not grow with the entries of theta."""

    def _workers(self, work: float, what: str) -> int:
        if work > MOST_WORK:
            raise TooLargeError(
                f"{what} would take {work:.1e} operations for each step of the horizon, and the "
                f'limit is {MOST_WORK:.0e}. Use `estimate`, with the "value" baseline.'
            )
        return cpu_count() if work * self.timeline.steps > 1e6 else 1

    def second_moment(self, weights: Weights, outer: bool = False) -> FloatArray:
        decomposition, model, pi = self.decomposition, self.model, self.timeline.chance
        if outer or (decomposition.setting.compiled.dense and model.n > 64):  # BLAS is faster
            return super().second_moment(weights, outer)
        outcomes = model.outcomes
        workers = self._workers(len(outcomes.value) * pi.size, "The exact variance")
        psi = scores.score_blocks(pi)
        drift, pair = pi * decomposition.centred_td, outcomes.row_of_entries()
        noise, share = decomposition.noise.by_outcome, pi.ravel()[pair]
        drift_flow = drift.reshape(-1, pi.size).take(pair, 1) * outcomes.value + share * noise
        sources = [np.einsum("tsa,sab->tsb", x, psi) for x in (drift, weights.cross_source)]
        terms = np.array([*sources, weights.by_mean, weights.by_noise, weights.by_cross], order="C")
        discounts = decomposition.weight, weights.coupling, weights.cross_discount
        met = moments.cross_moments(
            model, share * outcomes.value, drift_flow, noise, terms, discounts, workers
        )
        total = np.sum((weights.own.sum(0)[:, :, None] * psi + 2 * met.swapaxes(1, 2)) * psi, 1)
        return model.expand(total, 0).ravel()

    def _return_chances(self, weights: FloatArray) -> FloatArray:
        """Pr(s_{k+1} = s | s_0 = s, a_0 = a), as (lags, n, A), for a sum with these weights.

        Once the chain has forgotten its start, so that a no longer matters, the rest are left out.
        """
        flow_matrix = self.timeline.transitions
        workers = self._workers(flow_matrix.size * self.model.n, "The optimal baseline")
        rows = (
            Sparse.of("P", flow_matrix)
            if is_sparse(flow_matrix)
            else np.ascontiguousarray(flow_matrix)
        )
        negligible = 1e-13 / (np.cumsum(weights[::-1])[::-1] + 1e-300)
        return moments.return_chances(self.model, rows, negligible, workers)

    def baseline_cross_term(self, visits: FloatArray, later: float, earlier: float) -> FloatArray:
        timeline, pi, centred_td = (
            self.timeline,
            self.timeline.chance,
            self.decomposition.centred_td,
        )
        lags = np.arange(1.0, timeline.horizon)
        weights = later**lags + earlier**lags
        back = self._return_chances(weights)
        back = pi**2 * scores.centred(pi, back * weights[: len(back), None, None])
        # Σ_t Σ_k visits_t·back_k·surprise_{t+k+1}, of which the first two make a convolution.
        length = 2 ** (timeline.horizon + len(back)).bit_length()
        require_memory(40 * length * pi.size, "The optimal baseline")
        spectrum = np.fft.rfft(back, length, 0) * np.fft.rfft(visits, length, 0)[:, :, None]
        met = np.fft.irfft(spectrum, length, 0)[: timeline.horizon - 1]
        return np.einsum("tsa,tsa->s", met, scores.centred(pi, centred_td[1:]))


def cross_terms_for(decomposition: Decomposition) -> GeneralMoments:
    compiled = decomposition.setting.compiled
    if not compiled.tabular:
        return GeneralMoments(decomposition)
    return (TabularHorizonMoments if compiled.horizon else TabularMoments)(decomposition)
