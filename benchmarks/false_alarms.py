"""How often a sampled audit calls right code biased: false_alarms.py [AUDITS]

One in a million cannot be counted. So this also counts alarms at the thresholds for looser rates,
which shows whether the tails are as light as the test assumes.
"""

import sys
from unittest.mock import patch

import numpy as np
from harness import print_header, print_row

import fastpg as pg
from fastpg.checks.audit import evidence, verdict

RATES = 0.3, 0.1, 0.01, evidence.FALSE_ALARMS
PLAIN = pg.Target(1)


def weighted(weights):
    def gradient(logits, b):
        sums, pi = np.zeros(logits.shape), np.exp(logits)
        np.add.at(
            sums, (b.observations, b.actions), weights(b.rewards.sum(1, keepdims=True)) * b.mask
        )
        return (sums - pi * (sums.sum(1) / pi.sum(1))[:, None]) / len(b.mask)

    return gradient


def alarms(function, size, seed):
    """At each rate, on the evidence of one audit."""
    with patch.object(verdict, "Comparison", wraps=verdict.Comparison) as comparison:
        report = pg.audit(function, PLAIN, batch_size=size, rng=seed)
    seen, right = comparison.call_args.args
    found = []
    for rate in RATES[:-1]:
        with patch.object(evidence, "FALSE_ALARMS", rate):
            found.append(not evidence.Evidence(seen.trials).fits(right))
    return [*found, report.verdict != "unbiased"]


def main(audits=100):
    rng = np.random.default_rng(0)
    print_header("Right estimator", "Audits", *(f"Alarms at {rate:g}" for rate in RATES))
    for name, size, weights in [
        ("Episodes dropped at random", 2, lambda G: 2 * G * (rng.random(G.shape) < 0.5)),
        ("A neighbour as the baseline", 8, lambda G: G - np.roll(G, 1)),
        (
            "The others' best as the baseline",
            32,
            lambda G: G - np.where(G.max() == G, *np.sort(G, 0)[-2:]),
        ),
    ]:
        counts = np.sum([alarms(weighted(weights), size, seed) for seed in range(audits)], 0)
        print_row(f"{name}, {size} episodes", audits, *counts)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
