"""The baseline that makes an estimator's total variance least."""

from typing import Any

import numpy as np

from fastpg.moments.decomposition import Decomposition
from fastpg.moments.rule import Rule
from fastpg.moments.setting import OnModel
from fastpg.moments.tabular import cross_terms_for


def best_baseline(setting: OnModel, rule: Rule) -> Any:
    """The baseline for a rule that has none: (S,), or a number for the total return."""
    decomposition, timeline = Decomposition(setting, rule), setting.timeline
    terms, w, psi = cross_terms_for(decomposition), decomposition.weight, decomposition.scores
    norms = np.asarray((psi * psi).sum(1)).reshape(setting.table.mask.shape)[timeline.seen]
    size, centred_td = timeline.mean(norms), timeline.mean(norms * decomposition.centred_td)
    if rule.total:  # E[G·‖Σψ‖²] / E‖Σψ‖²
        visits, bottom = decomposition.visits(w), np.sum(decomposition.visits(1.0) * size)
        top = np.sum(decomposition.past(1.0) * size + visits * centred_td)
        top += 2 * terms.baseline_cross_term(visits, w, 0.0).sum()
        return float(top / bottom) if bottom > 1e-300 else setting.evaluation.objective
    visits = decomposition.visits(w * w)
    top = np.sum(visits * (centred_td + size * decomposition.level), 0)
    top += terms.baseline_cross_term(visits, w, w * decomposition.kappa)
    bottom = visits.sum(0) * size
    best = np.divide(top, bottom, out=decomposition.level[0].copy(), where=bottom > 1e-300)
    return setting.model.expand(best)
