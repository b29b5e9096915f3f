"""`audit`: the exact expectation of a user's estimator, and a verdict on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastpg.arguments import as_count, as_flag, as_number, as_numbers, shown
from fastpg.arrays import FloatArray
from fastpg.checks.audit import probes
from fastpg.checks.audit.faults import TRUNCATION, explain_scale, faulty_weights
from fastpg.checks.audit.probes import Enumeration
from fastpg.errors import ModelError
from fastpg.sampling.trajectories import Batch
from fastpg.text import Text

CALLS = 5000
LARGEST_BATCH = 64


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """`verdict` is "unbiased", "rescaled" (by a positive factor) or "biased".

    `scale` is the mean's component along the gradient, as a multiple of it, and `angle` their angle
    in degrees. `diagnosis` names the known faults that give this very mean. A failure is a proof;
    a pass covers the probes, whose (mean, gradient) are in `probes`.
    """

    verdict: str
    scale: float
    angle: float
    diagnosis: str
    calls: int
    probes: dict[str, tuple[FloatArray, FloatArray]]

    def assert_unbiased(self) -> None:
        """Raise an AssertionError with the whole report, unless the verdict is "unbiased"."""
        __tracebackhide__ = True
        if self.verdict != "unbiased":
            raise AssertionError(self._report())

    def __str__(self) -> str:
        return str(Text(self._report()))

    def _report(self) -> str:
        lines = [
            f"The estimator is {self.verdict}: scale {self.scale:.6g}, angle {self.angle:.3g}°, "
            f"exactly, over {self.calls:,} batches.",
            self.diagnosis,
        ]
        if self.verdict != "unbiased":
            name = max(self.probes, key=lambda name: np.abs(np.subtract(*self.probes[name])).max())
            mean, gradient = (np.round(x[:-1], 6).tolist() for x in self.probes[name])
            lines += [f'On the probe "{name}":', f"  its mean  {mean}", f"  gradient  {gradient}"]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Audit({self.verdict}, scale={self.scale:.6g}, angle={self.angle:.3g}°)"


def audit(
    function: Callable[[FloatArray, Batch], Any],
    *,
    gamma: float,
    batch_size: int = 2,
    bootstraps: bool = False,
) -> Audit:
    """Find the exact mean of `function(logits, batch)`, an estimate of ∇J, on tiny probe MDPs.

    `logits` is a table (O, A), and `batch` holds NumPy arrays (episodes, time), zero where padded:
    `observations`, `actions`, `rewards`, `next_observations`, `mask`, `terminated`, `truncated`,
    and the exact critic's `values` and `next_values`. `bootstraps=True` adds a probe whose episodes
    are cut short. Above 6 episodes, each batch is tried in one order only.
    """
    if not callable(function):
        raise ModelError(
            f"function must be callable, as function(logits, batch), not {shown(function)}."
        )
    gamma, size = (
        as_number("gamma", gamma, 0, 1),
        as_count("batch_size", batch_size, 1, LARGEST_BATCH),
    )
    ordered = size <= 6
    chosen = _choose_probes(gamma, size, ordered, as_flag("bootstraps", bootstraps))
    listed = [probe.batches(size, ordered) for probe in chosen]
    results = [
        _expectation(function, probe, *batches)
        for probe, batches in zip(chosen, listed, strict=True)
    ]
    means, noise = [mean for mean, _ in results], max(noise for _, noise in results)
    measured, target = _joined(means), _joined([probe.target for probe in chosen])
    tolerance = 1e-6 + noise / max(np.abs(measured).max(), 1e-3 * np.abs(target).max())

    scale = _factor(measured, target)
    across = float(np.linalg.norm(measured - scale * target))
    angle = math.degrees(math.atan2(across, scale * float(np.linalg.norm(target))))
    if np.abs(measured).max() <= 1e-12 * np.abs(target).max() + noise:
        verdict, angle = "biased", 90.0
        faults = [
            "the mean is zero: the weights do not depend on the actions, or the scores are detached"
        ]
        faults += ["or a batch of one is its own baseline"] * (size == 1)
    elif _fits(measured, target, tolerance):
        verdict = (
            "unbiased" if abs(scale - 1) <= tolerance else "rescaled" if scale > 0 else "biased"
        )
        faults = explain_scale(scale, size, tolerance)
    else:
        verdict, faults = "biased", _name_faults(chosen, listed, means, gamma, tolerance)
    diagnosis = (
        "No known fault gives this mean."
        if verdict != "unbiased"
        else "No fault shows on the probes."
    )
    if faults:
        diagnosis = "\n".join(
            ["What gives exactly this mean:", *(f"  - {fault}" for fault in faults)]
        )
    found = {
        probe.probe.name: (mean, probe.target) for probe, mean in zip(chosen, means, strict=True)
    }
    return Audit(
        verdict, scale, angle, Text(diagnosis), sum(len(chances) for _, chances in listed), found
    )


def _choose_probes(gamma: float, size: int, ordered: bool, bootstraps: bool) -> list[Enumeration]:
    """The probes that fit the budget, most telling first."""
    width = 4 if size == 3 else 3  # a square batch would hide a transposition
    cut = [probes.CUT if size < 3 else probes.CUT_AT_ONCE] * bootstraps
    chosen, calls = [], 0
    for probe in [probes.FORK, *cut, probes.LOOP, probes.CHAIN, probes.THREE_ACTIONS]:
        enumeration = Enumeration(probe, gamma, width)
        if calls + enumeration.count(size, ordered) <= CALLS:
            chosen.append(enumeration)
            calls += enumeration.count(size, ordered)
    return chosen


def _expectation(
    function: Any, probe: Enumeration, members: Any, chances: FloatArray
) -> tuple[FloatArray, float]:
    """The function's mean, and how far its own rounding may have moved that."""
    values = np.empty((len(members), *probe.logits.shape))
    for i, episodes in enumerate(members):
        batch = probe.take(episodes)
        result = function(probe.logits.copy(), batch)
        value = as_numbers(
            "The function's result", result.detach() if hasattr(result, "detach") else result
        )
        if value.shape != probe.logits.shape:
            raise ModelError(
                f"The function returned shape {value.shape}, but must return the gradient with "
                f"respect to the logits, of shape {probe.logits.shape}."
            )
        if not np.isfinite(value).all():
            batch = probe.take(episodes)
            raise ModelError(
                f"The function returned {value[~np.isfinite(value)][0]} for actions "
                f"{batch.actions.tolist()}, rewards {batch.rewards.tolist()} and lengths "
                f"{batch.mask.sum(1).tolist()}. It must be finite: "
                "look for a division by a spread or a count that can be 0."
            )
        values[i] = value
    in_single = (values == values.astype(np.float32)).all()
    size = np.tensordot(chances, np.abs(values), 1).max()
    return np.tensordot(chances, values, 1), float(size * (1e-6 if in_single else 1e-13))


def _joined(tables: list[FloatArray]) -> FloatArray:
    return np.concatenate([table.ravel() for table in tables])


def _factor(measured: FloatArray, model: FloatArray) -> float:
    return float(measured @ model / (model @ model)) if np.abs(model).max() > 1e-12 else 0.0


def _fits(measured: FloatArray, model: FloatArray, tolerance: float) -> bool:
    """Whether `measured` is a multiple of `model`."""
    return bool(
        np.abs(measured - _factor(measured, model) * model).max()
        <= tolerance * np.abs(measured).max()
    )


def _name_faults(
    chosen: list[Enumeration],
    listed: list[Any],
    means: list[FloatArray],
    gamma: float,
    tolerance: float,
) -> list[str]:
    whole = [i for i, probe in enumerate(chosen) if not probe.is_cut]
    measured, size = _joined([means[i] for i in whole]), listed[0][0].shape[1]
    if _fits(measured, _joined([chosen[i].target for i in whole]), tolerance):
        return [TRUNCATION]  # it is right wherever episodes run to their end
    spellings = []
    for i in whole:
        batch, chances = chosen[i].take(listed[i][0]), listed[i][1][:, None, None]
        spellings.append(
            [
                (names, chosen[i].gradient(batch, x * chances / size))
                for names, x in faulty_weights(batch, gamma)
            ]
        )
    fits: dict[tuple[str, ...], float] = {}
    for spelling in zip(*spellings, strict=True):
        model = _joined([mean for _, mean in spelling])
        if _fits(measured, model, tolerance):
            fits.setdefault(spelling[0][0], _factor(measured, model))
    fewest = min(map(len, fits), default=0)  # at γ = 1, dropping γ^t as well changes nothing
    faults = [", and ".join(names) for names in fits if len(names) == fewest]
    return faults + (explain_scale(-1, size, tolerance) if fits and max(fits.values()) < 0 else [])
