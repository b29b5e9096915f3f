"""The baseline that makes an estimator's total variance least."""

from typing import Any

import numpy as np

from fastpg.sampling.centred import Centred
from fastpg.sampling.round_trips import route_for
from fastpg.sampling.rule import Rule
from fastpg.sampling.setting import OnModel


def best_baseline(setting: OnModel, rule: Rule) -> Any:
    """The baseline for a rule that has none: (S,), or a number for the total return."""
    centred, timeline = Centred(setting, rule), setting.timeline
    route, w, psi = route_for(centred), centred.weight, centred.scores
    norms = np.asarray((psi * psi).sum(1)).reshape(setting.table.mask.shape)[timeline.seen]
    size, surprise = timeline.mean(norms), timeline.mean(norms * centred.surprise)
    if rule.total:  # E[G·‖Σψ‖²] / E‖Σψ‖²
        visits, bottom = centred.visits(w), np.sum(centred.visits(1.0) * size)
        top = np.sum(centred.past(1.0) * size + visits * surprise)
        top += 2 * route.pull(visits, w, 0.0).sum()
        return float(top / bottom) if bottom > 1e-300 else setting.evaluation.objective
    visits = centred.visits(w * w)
    top = np.sum(visits * (surprise + size * centred.level), 0)
    top += route.pull(visits, w, w * centred.kappa)
    bottom = visits.sum(0) * size
    best = np.divide(top, bottom, out=centred.level[0].copy(), where=bottom > 1e-300)
    return setting.chain.expand(best)
