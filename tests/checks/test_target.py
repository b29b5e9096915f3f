"""`Target` against autodiff of its written loss, and against a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import fastpg as pg
from fastpg.checks.audit.batches import Shape, sample_batches, take
from fastpg.checks.audit.probes import Episodes, setups_for
from fastpg.checks.audit.target import CHOICES

jax.config.update("jax_enable_x64", True)

TARGETS = st.builds(
    pg.Target,
    st.sampled_from([0.7, 1]),
    **{name: st.sampled_from(choices) for name, choices in CHOICES.items()},
    lam=st.sampled_from([0, 0.6, 1]),
    ddof=st.sampled_from([0, 1]),
    eps=st.just(1e-3),
    discount_scores=st.booleans(),
    clip=st.sampled_from([None, 0.2, (0.1, 0.3), np.inf]),
    entropy=st.sampled_from([0, 0.3]),
    kl=st.sampled_from([0, 0.4]),
).filter(lambda x: x.advantage == "total" or x.normalise in (None, "batch_std"))


def weights_of(x, b, e):
    """One episode's advantages, by their defining sums."""
    real = b.mask[e]
    r = (b.rewards - (x.kl_form == "reward") * x.kl * (b.old_log_probs - b.ref_log_probs))[e, real]
    rate = x.gamma
    if x.advantage == "gae":
        ends = (b.terminated | (b.truncated & (x.truncation == "terminal")))[e, real]
        r, rate = r + x.gamma * b.next_values[e, real] * ~ends - b.values[e, real], rate * x.lam
    sums = np.array([sum(rate**k * y for k, y in enumerate(r[t:])) for t in range(len(r))])
    return np.full(len(r), sums[0]) if x.advantage == "total" else sums


def normalised(x, b, weights, e):
    own, peers = (
        weights[e],
        np.array([w[0] for w, g in zip(weights, b.groups, strict=True) if g == b.groups[e]]),
    )
    if x.normalise == "leave_one_out":
        return own - (peers.sum() - own) / (len(peers) - 1)
    pool = np.concatenate(weights) if x.normalise == "batch_std" else peers
    if x.normalise in ("batch_std", "group_std"):
        return (own - pool.mean()) / (pool.std(ddof=x.ddof) + x.eps)
    return own - pool.mean() if x.normalise else own


def objective(logits, x, b):
    weights = [weights_of(x, b, e) for e in range(len(b.mask))]
    A, decay, counts = np.zeros(b.mask.shape), np.zeros(b.mask.shape), b.mask.sum(1, keepdims=True)
    for e, real in enumerate(b.mask):
        rate = x.gamma if x.discount_scores and x.advantage != "total" else 1
        A[e, real], decay[e, real] = normalised(x, b, weights, e), rate ** np.arange(real.sum())
    table, ref = jax.nn.log_softmax(logits), jax.nn.log_softmax(b.ref_logits)
    terms = table[b.observations, b.actions] * A
    if x.clip is not None:
        gap, (low, high) = (
            table[b.observations, b.actions] - b.old_log_probs,
            np.broadcast_to(x.clip, 2),
        )
        ratio = jnp.exp(
            (gap * b.mask).sum(1, keepdims=True) / counts if x.ratio == "episode" else gap
        )
        terms = jnp.minimum(ratio * A, jnp.clip(ratio, 1 - low, 1 + high) * A)
    kl = {
        "reverse": jnp.exp(table) * (table - ref),
        "forward": jnp.exp(ref) * (ref - table),
        "reward": 0,
    }
    terms += (-x.entropy * jnp.exp(table) * table - x.kl * kl[x.kl_form]).sum(1)[b.observations]
    divisor = {"episodes": len(A), "steps": counts.sum(), "each_episode": len(A) * counts}
    return (terms * decay / divisor[x.reduce]).sum()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(TARGETS, st.integers(0, 1000))
def test_the_estimate_is_the_gradient_of_the_written_loss(target, seed):
    rng, shape = np.random.default_rng(seed), Shape(2, 3)
    probe = Episodes(rng.choice(setups_for(target, 6, truncates=True, holes=True, exact=False)), 7)
    batch = take(probe, sample_batches(probe, shape, 1, rng)[0], shape)
    logits = probe.setup.logits + 0.3 * rng.normal(size=(5, 3))
    expected = np.asarray(jax.grad(objective)(logits, target, batch))
    assert target(logits, batch) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(("size", "rate", "factor"), [(8, 0.05, 2.313332), (64, 0.5, 1.968620)])
def test_grpo_multiplies_the_gradient_of_a_pass_rate_by_a_known_factor(size, rate, factor):
    target, logits, mean = pg.Target.grpo(eps=1e-6, clip=None), np.log([[1 - rate, rate]]), 0
    for passes in range(size + 1):
        actions = (np.arange(size) < passes) * 1
        batch = pg.Trajectories(0 * actions, actions, actions, np.ones(size, int)).padded()
        mean += binom.pmf(passes, size, rate) * target(logits, batch)[0, 1]
    assert mean / (rate * (1 - rate)) == pytest.approx(factor, abs=1e-6)


@pytest.mark.parametrize(
    "fields",
    [
        {"lam": 0.5},
        {"clip": (0.1, 0.3)},
        {"ratio": "episode"},
        {"ddof": 0},
        {"kl": 0.25},
        {"entropy": 0.01, "reduce": "each_episode"},
    ],
    ids=str,
)
def test_nearest_finds_the_fields_that_were_changed(fields):
    actual = pg.Target.ppo(0.9, **fields)
    report = pg.audit(actual, pg.Target.ppo(0.9))
    assert report.verdict == "biased"
    assert report.nearest == actual
    assert all(f"{name} = " in report.diagnosis for name in fields)
