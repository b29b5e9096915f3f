"""Known faults, as the weight that each gives to a step's score.

Arrays are (batches, episodes, time). A fault has many spellings, and is matched up to a factor.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastpg.arrays import FloatArray
from fastpg.sampling.trajectories import Batch

NO_DISCOUNT = "the scores lack their γ^t factor"
TRUNCATION = "truncation is taken for termination: bootstrap from next_values where truncated"


def _to_go(rewards: FloatArray, gamma: float) -> FloatArray:
    returns = np.array(rewards)
    for t in reversed(range(returns.shape[-1] - 1)):
        returns[..., t] += gamma * returns[..., t + 1]
    return returns


def _leaked(rewards: FloatArray, mask: Any, gamma: float) -> FloatArray:
    """Returns over each batch's steps laid end to end, skipping those that `mask` leaves out."""
    returns, kept = rewards.reshape(len(rewards), -1).copy(), mask.reshape(len(rewards), -1)
    for k in reversed(range(returns.shape[1] - 1)):
        returns[:, k] += np.where(kept[:, k], gamma, 1) * returns[:, k + 1]
    return returns.reshape(rewards.shape)


def faulty_weights(batch: Batch, gamma: float) -> Iterator[tuple[tuple[str, ...], FloatArray]]:
    """The faults of each spelling, and its weights. The spellings come in a fixed order."""
    mask, rewards = batch.mask, batch.rewards
    values: Any = batch.values
    next_values: Any = batch.next_values
    discounts = gamma ** np.arange(mask.shape[-1])
    lengths, steps = mask.sum(2, keepdims=True), mask.sum((1, 2), keepdims=True)
    returns = _to_go(rewards, gamma)

    def standardised(x: FloatArray, axes: Any, count: Any, scaled: bool) -> FloatArray:
        x = (x - (x * mask).sum(axes, keepdims=True) / count) * mask
        return x / (np.sqrt((x * x).sum(axes, keepdims=True) / count) + 1e-8) if scaled else x

    def misuses(x: FloatArray) -> Iterator[tuple[str, FloatArray]]:
        yield "returns are centred within each episode", standardised(x, 2, lengths, False)
        yield (
            "returns are centred on the mean over all steps",
            standardised(x, (1, 2), steps, False),
        )
        within, across = "within each episode", "across the batch"
        yield f"returns are standardised {within}", standardised(x, 2, lengths, True)
        yield f"returns are standardised {across}", standardised(x, (1, 2), steps, True)
        yield "the loss is a mean over valid steps, whose number depends on the actions", x / steps
        yield (
            "the loss is a mean over each episode's steps, whose number depends on the actions",
            x / lengths,
        )
        broadcast = "scores and returns are broadcast against each other over steps"
        for axes, count in [((2,), lengths), ((1, 2), steps)]:
            for divisor in (1, count, count**2):
                yield broadcast, (x * mask).sum(axes, keepdims=True) / divisor + 0 * x

    total = returns[..., :1] + 0 * returns
    td = rewards + gamma * next_values - values
    for base in (returns, returns - values, td):
        yield (NO_DISCOUNT,), base
        for fault, weights in misuses(base):
            yield (fault,), discounts * weights
            yield (fault, NO_DISCOUNT), weights
    for base in (discounts * returns, discounts * (returns - values), discounts * td, total):
        yield from (((fault,), weights) for fault, weights in misuses(base))

    leak = "returns leak across episodes: reset them where an episode ends"
    wrong_returns = [
        (leak, _leaked(rewards, mask, gamma)),
        (leak, _leaked(rewards, np.ones_like(mask), gamma)),
        ("the returns are not discounted", _to_go(rewards, 1)),
        ("each score is weighted by its own reward alone", rewards),
        ("the returns leave out each step's own reward", returns - rewards),
        ("the returns sum past rewards, not future ones", np.cumsum(discounts * rewards, 2)),
        ("γ^t is applied twice", discounts * returns),
    ]
    for fault, weights in wrong_returns:
        yield (fault,), discounts * weights
        yield (fault, NO_DISCOUNT), weights


def explain_scale(scale: float, size: int, tolerance: float) -> list[str]:
    """The known faults that multiply the mean by this, for batches of `size` episodes."""
    faults = ["the sign is flipped: this is the gradient of the loss, −J, not of J"] * (scale < 0)
    known = [
        (1 - 1 / size, "the baseline is the batch's own mean return, which scales by 1 − 1/N"),
        (1 / size, "scores (N,) are broadcast against returns (N, 1), which scales by 1/N"),
        (size, "it is a sum over the batch in place of a mean, which scales by N"),
    ]  # fmt: skip
    if abs(abs(scale) - 1) > tolerance:
        fits = [
            fault for factor, fault in known if abs(abs(scale) - factor) <= tolerance * abs(scale)
        ]
        faults += fits or [
            f"it has a constant factor of {abs(scale):.6g}, as from a mean over padded steps"
        ]
    return faults
