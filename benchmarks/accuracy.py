"""Each public quantity's error on generated hard problems: accuracy.py [COUNT [FIRST_SEED]]

Every fifth problem is a large one. The gradient is set beside NumPy's and JAX's on the small ones.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import machine, print_header, print_row

import fastpg as pg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from accuracy_trial import Result, Trial
from hard_problems import hard_case, large_case

jax.config.update("jax_enable_x64", True)


def textbook(xp, case, theta):
    """J and ∇J as a script would compute them, in NumPy or in jax.numpy."""
    live, mask = case.live, case.mask
    P, seen, start = case.P[live][:, :, live], case.seen[live], case.start[live]
    R, n = (case.P * case.paid).sum(2)[live], len(live)
    logits = xp.where(mask, theta if case.features is None else case.features @ theta, -1e30)
    gap = logits - logits.max(1, keepdims=True)
    log_pi = gap - xp.log(xp.exp(gap).sum(1, keepdims=True))
    pi, bonus = xp.exp(log_pi), -case.entropy * log_pi * mask
    flows = case.gamma * xp.einsum("sa,sat->st", seen @ pi, P)
    r = (seen @ pi * R).sum(1) + seen @ (pi * bonus).sum(1)
    if case.horizon:
        d, v = [start], [0 * r]
        for _ in range(case.horizon - 1):
            d, v = [*d, d[-1] @ flows], [r + flows @ v[0], *v]
        d, v = xp.stack(d), xp.stack(v)
    else:
        M = xp.eye(n) - flows + case.average / n
        d = xp.linalg.solve(M.T, np.full(n, 1 / n) if case.average else start)[None]
        v = xp.linalg.solve(M, r)[None]
    q = seen.T @ (d.sum(0)[:, None] * R + case.gamma * xp.einsum("us,sat,ut->sa", d, P, v))
    q = q + (d.sum(0) @ seen)[:, None] * bonus
    by_logit = pi * (q - (pi * q).sum(1, keepdims=True))
    return d.sum(0) @ r, by_logit if case.features is None else xp.einsum(
        "oa,oak->k", by_logit, case.features
    )


def attempt(trial, quantity):
    """A refusal is no silent error, and counts with the warnings."""
    try:
        return trial.run(quantity)
    except pg.ModelError:
        return Result(np.inf, warned=True)


def errors(seed):
    """Each quantity's result, and the errors of NumPy's and JAX's gradient, or nan."""
    case = large_case(seed) if seed % 5 == 4 else hard_case(seed)
    trial, plain, autodiff = Trial(case), np.nan, np.nan
    results = [attempt(trial, quantity) for quantity in Trial.QUANTITIES]
    if not trial.is_large:
        try:
            with np.errstate(all="ignore"):
                plain = trial.gradient_error_of(textbook(np, case, case.theta)[1])
        except np.linalg.LinAlgError:
            plain = np.inf
    if seed % 10 == 0:  # compiling each problem is slow
        gradient = jax.jit(jax.grad(lambda theta: textbook(jnp, case, theta)[0]))(case.theta)
        autodiff = trial.gradient_error_of(np.asarray(gradient))
    for quantity, result in zip(Trial.QUANTITIES, results, strict=True):
        if result and (result.warned or result.error > 1e-10):
            print(f"seed {seed}, {quantity}: {result}", file=sys.stderr, flush=True)
    return results, trial.is_large, plain, autodiff


def main(count=2500, first=200_000):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the workers already fill the cores
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = pool.map(errors, range(first, first + count), 5)
    results, is_large, *others = zip(*rows, strict=True)
    print(machine("jax", "mpmath"), end="\n\n")
    print_header(
        "Quantity",
        "Problems",
        "Of those, large",
        "Warned or refused",
        "Off in silence",
        "Worst silent error",
    )
    for quantity, column in zip(Trial.QUANTITIES, zip(*results, strict=True), strict=True):
        found = [x for x in column if x]
        large = sum(bool(x and flag) for x, flag in zip(column, is_large, strict=True))
        silent = np.array([x.error for x in found if not x.warned])
        counts = len(found), large, len(found) - len(silent), np.sum(silent > 1e-10)
        print_row(f"`{quantity}`", *(f"{x:,}" for x in counts), f"{silent.max():.0e}")
    for name, column in zip(["NumPy", "JAX"], np.array(others), strict=True):
        tried = column[~np.isnan(column)]
        print(f"\n{name} had ten digits of ∇J on {np.mean(tried <= 1e-10):.0%} of {len(tried):,}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
