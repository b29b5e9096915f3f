"""Known faults that no `Target` expresses, as the weight that each gives to a step's score.

Arrays are (batches, episodes, time). A fault has many spellings, and is matched up to a factor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from fastpg.arrays import BoolArray, FloatArray
from fastpg.checks.audit.evidence import Evidence
from fastpg.checks.audit.nearest import QUICK_STEPS, confirmed
from fastpg.checks.audit.target import (
    SampledKL,
    Target,
    advantages,
    has_kl_term,
    td_errors,
    times,
    to_go,
)

NO_DISCOUNT = "the scores lack their γ^t factor"
LEAK = "returns leak across episodes: reset them where an episode ends"
BROADCAST = "scores and returns are broadcast against each other over steps"
K1 = "the KL term is k1, whose gradient ignores the reference: in a loss, use k2 or k3"


class _WithK1(SampledKL):
    """The estimate is log π − log ref."""

    def slope(self, gap: FloatArray) -> FloatArray:
        return np.full(gap.shape, -1.0)


def named_faults(
    evidence: Evidence, targets: Sequence[Target], slack: float
) -> tuple[list[str], float]:
    """The faults that give the function's mean when made in one of these targets, and its scale."""
    quick, found = evidence.thinned(QUICK_STEPS), {}
    for target in targets:
        spellings = zip(
            _spellings(target, quick.batches), _spellings(target, evidence.batches), strict=True
        )
        for (fault, changed, weights), (_, _, all_weights) in spellings:
            if fault not in found and confirmed(quick, changed, weights()):
                fit = confirmed(evidence, changed, all_weights())
                if fit and fit.slack <= slack:
                    found[fault] = fit.scale
    fewest = min((fault.count(", and ") for fault in found), default=0)
    faults = [fault for fault in found if fault.count(", and ") == fewest]
    return faults, found[faults[0]] if faults else 1.0


def _spellings(
    target: Target, batch: Any
) -> Iterator[tuple[str, Target, Callable[[], FloatArray]]]:
    """Each fault, the target to apply its weights in, and a function that gives those."""
    flat = replace(target, discount_scores=False)
    own = cache(partial(advantages, target, batch))
    has_discount = target.discount_scores and target.advantage != "total" and target.gamma < 1
    wrong = [
        *_wrong_returns(target, batch),
        *((fault, lambda f=f: f(own())) for fault, f in _misuses(batch)),
    ]
    if has_kl_term(target):
        yield K1, _WithK1(**vars(target)), own
    for fault, weights in wrong:
        yield fault, target, weights
        if has_discount:
            yield f"{fault}, and {NO_DISCOUNT}", flat, weights
    for fault, misuse in _misuses(batch) if has_discount else ():  # after the γ^t, not before
        yield fault, flat, lambda f=misuse: f(target.gamma ** times(batch.mask) * own())  # type: ignore[misc]


def _leaked(x: FloatArray, discount: float, mask: BoolArray, stops: Any = False) -> FloatArray:
    """Sums over each batch's steps laid end to end, which only `stops` cut."""
    sums, kept = (np.where(mask, x, 0).reshape(len(x), -1), mask.reshape(len(x), -1))
    carry = np.where(kept, discount, 1) * ~np.broadcast_to(stops, x.shape).reshape(sums.shape)
    for k in reversed(range(sums.shape[1] - 1)):
        sums[:, k] += carry[:, k] * sums[:, k + 1]
    return sums.reshape(x.shape)


def _wrong_returns(target: Target, batch: Any) -> Iterator[tuple[str, Callable[[], FloatArray]]]:
    gamma, mask, rewards, everywhere = (
        target.gamma,
        batch.mask,
        batch.rewards,
        np.ones_like(batch.mask),
    )
    x, decay = rewards, gamma
    if target.advantage == "gae":
        x, decay = td_errors(target, batch, rewards), gamma * target.lam
        unmasked = rewards + gamma * batch.next_values - batch.values
        yield (
            "the critic is not masked after termination: multiply next_values by ~terminated",
            lambda: to_go(unmasked, decay, mask),
        )
        yield "TD errors in the padding are not masked", lambda: to_go(x, decay, everywhere)
        yield (
            "the critic is masked neither after termination nor in the padding: multiply "
            "next_values by ~terminated; and the TD errors by mask",
            lambda: to_go(unmasked, decay, everywhere),
        )
        yield (
            "the trace is not reset at a time limit",
            lambda: _leaked(x, decay, mask, batch.terminated),
        )
    yield LEAK, lambda: _leaked(x, decay, mask)
    yield LEAK, lambda: _leaked(x * mask, decay, everywhere)
    yield (
        "a masked position ends the return",
        lambda: _leaked(x, decay, mask, ~mask | batch.terminated | batch.truncated),
    )
    yield "the returns are not discounted", lambda: to_go(x, 1, mask)
    yield "each score is weighted by its own reward alone", lambda: rewards
    yield "the returns leave out each step's own reward", lambda: to_go(x, decay, mask) - x
    yield (
        "the returns sum past rewards, not future ones",
        lambda: np.cumsum(gamma ** times(mask) * rewards, -1),
    )
    yield (
        "the sum runs forwards in time",
        lambda: to_go(x[..., ::-1], decay, mask[..., ::-1])[..., ::-1],
    )
    yield "γ^t is applied twice", lambda: gamma ** times(mask) * to_go(x, decay, mask)


def _misuses(batch: Any) -> Iterator[tuple[str, Callable[[FloatArray], FloatArray]]]:
    """What can go wrong with weights that were right."""
    mask = batch.mask

    def mean(x: FloatArray, axes: Any, power: int = 1) -> FloatArray:
        count = np.maximum(mask.sum(axes, keepdims=True), 1)
        return (x * mask).sum(axes, keepdims=True) / count**power + 0 * x

    def standardised(x: FloatArray) -> FloatArray:
        return (x - mean(x, 2)) / (np.sqrt(mean((x - mean(x, 2)) ** 2, 2)) + 1e-8)

    yield "returns are centred within each episode", lambda x: x - mean(x, 2)
    yield "returns are centred on the mean over all steps", lambda x: x - mean(x, (1, 2))
    yield "returns are standardised within each episode", standardised
    yield (
        "returns are compared across groups, not within each",
        lambda x: x - x.mean(1, keepdims=True),
    )
    for axes, power in product([2, (1, 2)], range(3)):
        yield BROADCAST, partial(mean, axes=axes, power=power)


def explain_scale(scale: float, size: int, tolerance: float) -> list[str]:
    """The known faults that multiply the mean by this, for batches of `size` episodes."""
    faults = []
    if scale < 0:
        faults.append("the sign is flipped: this is the gradient of the loss, −J, not of J")
    known = [
        (1 - 1 / size, "the baseline is the batch's own mean return, which scales by 1 − 1/N"),
        (1 / size, "scores (N,) are broadcast against returns (N, 1), which scales by 1/N"),
        (size, "it is a sum over the batch in place of a mean, which scales by N"),
    ]
    if abs(abs(scale) - 1) > tolerance:
        fits = [fault for x, fault in known if abs(abs(scale) - x) <= tolerance * abs(scale)]
        constant = f"it has a constant factor of {abs(scale):.6g}, as from a mean over padded steps"
        faults += fits or [constant]
    return faults
