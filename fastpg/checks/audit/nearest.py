"""The search for the `Target` that a function does compute, with the fewest fields changed.

It is a beam search: each level changes one more field of the best candidates so far, and fits their
numbers by Gauss–Newton. A candidate counts only if it has the function's mean on every probe.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastpg.arrays import FloatArray
from fastpg.checks.audit.evidence import Evidence, factor
from fastpg.checks.audit.target import CHOICES, Target, changes

BEAM, LEVELS = 4, 4
QUICK_STEPS = 16_000  # positions in the thinned evidence that candidates are ranked on
CONFIRMED = 6  # candidates of a level that may be tried on the whole evidence
BOUNDS = {"gamma": (0, 1), "lam": (0, 1), "eps": (0, 10), "entropy": (-1e6, 1e6), "kl": (-1e6, 1e6)}


class Candidate(NamedTuple):
    """A target whose `free` numbers were fitted, and what is left between it and the function."""

    misfit: float
    target: Target
    free: frozenset[str]


class Nearest(NamedTuple):
    """The function is `scale` times this target: on every batch, or in the mean, to `slack`."""

    target: Target
    scale: float
    on_every_batch: bool
    slack: float


def find_nearest(evidence: Evidence, start: Target, clips: Sequence[Any] = ()) -> Nearest | None:
    """`clips` are the values to try for that field."""
    quick, beam = evidence.thinned(QUICK_STEPS), [Candidate(np.inf, start, frozenset())]
    if found := confirmed(evidence, start):
        return _with_unit_scale(evidence, found)
    seen: set[Any] = set()
    for level in range(LEVELS):
        moves = [move for parent in beam for move in _moves(parent, start, clips)]
        moves += _presets(start) if level == 0 else []
        candidates = []
        for target, free in moves:
            key = replace(target, **{name: getattr(start, name) for name in free}), free
            if key not in seen:
                seen.add(key)
                candidates.append(_fitted(quick, target, free))
        candidates.sort(key=lambda candidate: candidate.misfit)
        hopeful = [x for x in candidates[: 2 * CONFIRMED] if confirmed(quick, x.target)]
        refitted = (_fitted(evidence, x.target, x.free) for x in hopeful[:CONFIRMED])
        simplest = [x for c in refitted if (x := _simplest(evidence, start, c))]
        if simplest:
            return min(
                simplest,
                key=lambda x: (len(changes(start, x.target)), not x.on_every_batch, x.scale != 1),
            )
        beam = candidates[:BEAM]
    return None


def confirmed(
    evidence: Evidence, target: Target, weights: FloatArray | None = None
) -> Nearest | None:
    """If the function has the mean of this target, or of a multiple of it."""
    estimates = evidence.estimates(target, weights)
    for scale in (1.0, evidence.scale(estimates)):
        if scale and evidence.fits(scale * estimates):
            on_every_batch = not evidence.differences(scale * estimates).any()
            slack = 0.0 if evidence.exact else evidence.allowance(scale * estimates).max()
            return Nearest(target, scale, on_every_batch, 0.0 if on_every_batch else float(slack))
    return None


def _with_unit_scale(evidence: Evidence, found: Nearest) -> Nearest:
    """A group's own mean as the baseline only scales the mean, and is better named than fitted."""
    for normalise in ("group_mean", "leave_one_out") if found.scale != 1 else ():
        other = confirmed(evidence, replace(found.target, normalise=normalise))
        if other and other.scale == 1 and not found.on_every_batch:
            return other
    return found


def _moves(
    parent: Candidate, start: Target, clips: Sequence[Any]
) -> Iterator[tuple[Target, frozenset[str]]]:
    """Each way to change one more field that has an effect."""
    target, free = parent.target, parent.free
    options: dict[str, Sequence[Any]] = {
        name: CHOICES[name] for name in ("advantage", "normalise", "reduce")
    }
    numbers = ["gamma", "entropy", "kl"]
    if target.advantage != "total":
        options["discount_scores"] = [True, False]
    if target.advantage == "gae":
        options["truncation"], numbers = CHOICES["truncation"], [*numbers, "lam"]
    if target.normalise in ("batch_std", "group_std"):
        options["ddof"], numbers = [0, 1], [*numbers, "eps"]
    if start.clip is not None:
        options |= {"clip": [*clips, None, math.inf], "ratio": CHOICES["ratio"]}
    if target.kl:
        options["kl_form"] = CHOICES["kl_form"]
    for name, values in options.items():
        for value in values if getattr(target, name) == getattr(start, name) else ():
            if value != getattr(target, name):
                yield (
                    replace(target, **{name: value}),
                    free | ({"lam"} if value == "gae" else set()),
                )
    yield from ((target, free | {name}) for name in numbers if name not in free)
    if not target.kl:
        yield from (
            (replace(target, kl_form=form), free | {"kl"}) for form in CHOICES["kl_form"][1:]
        )


def _presets(start: Target) -> list[tuple[Target, frozenset[str]]]:
    """These are several changes from a plain target, none of which helps much alone."""
    kept = {name: getattr(start, name) for name in ("gamma", "clip", "entropy", "kl", "kl_form")}
    presets = Target.a2c(**kept), Target.ppo(**kept), Target.grpo(**kept), Target.dr_grpo(**kept)
    return [(x, frozenset({"lam"} if x.advantage == "gae" else ())) for x in presets]


def _fitted(evidence: Evidence, target: Target, free: frozenset[str]) -> Candidate:
    """Fit the free numbers and the scale, for as long as each step halves the misfit."""
    names, measured = sorted(free), evidence.measured.ravel()

    def residual(values: Any) -> FloatArray:
        mean = evidence.mean(evidence.estimates(_with(target, names, values))).ravel()
        return measured - factor(measured, mean) * mean

    x, (low, high) = (
        np.array([getattr(target, name) for name in names]),
        np.reshape([BOUNDS[name] for name in names], (-1, 2)).T,
    )
    left = residual(x)
    for attempt in range(12 if names else 0):
        steps = np.where(x + 1e-6 > high, -1e-6, 1e-6)
        slopes = np.transpose([(residual(x + step) - left) / step.sum() for step in np.diag(steps)])
        moved = np.clip(x - np.linalg.lstsq(slopes, left, 1e-8)[0], low, high)
        after = residual(moved)
        gain = np.linalg.norm(after) / (np.linalg.norm(left) + 1e-300)
        if gain < 1:
            x, left = moved, after
        if gain > (0.5 if attempt else 0.95) or np.abs(left).max() < evidence.rounding / 10:
            break
    return Candidate(float(np.linalg.norm(left)), _with(target, names, x), free)


def _with(target: Target, names: list[str], values: Any) -> Target:
    return replace(target, **dict(zip(names, values.tolist(), strict=True)))


def _simplest(evidence: Evidence, start: Target, candidate: Candidate) -> Nearest | None:
    """Undo each change that is not needed, and round each number as far as it still fits."""
    if (found := confirmed(evidence, candidate.target)) is None:
        return None
    for name, value in changes(start, candidate.target).items():
        simpler = [getattr(start, name)]
        if name in candidate.free:
            simpler += [0.0] if abs(value) < 1e-12 else []
            simpler += [float(f"{value:.{digits}g}") for digits in range(1, 7)]
        for choice in simpler:
            other = confirmed(evidence, replace(found.target, **{name: choice}))
            if (
                other
                and other.on_every_batch >= found.on_every_batch
                and (other.scale == 1) >= (found.scale == 1)
            ):
                found = other
                break
    return found
