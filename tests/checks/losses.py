"""PyTorch losses as people write them. A keyword `bug` changes one line of a right one."""

import numpy as np
import torch

import fastpg as pg

GAMMA, LAM, CLIP, BONUS, BETA = 0.97, 0.9, 0.2, 0.02, 0.1
PPO = pg.Target.ppo(GAMMA, lam=LAM, clip=CLIP, entropy=BONUS)
GRPO = pg.Target.grpo(eps=1e-4, kl=BETA, kl_form="forward")


def differentiated(objective, dtype=torch.float64):
    """`objective(table of log π, batch of tensors)`, as a function for `audit`."""

    def gradient(logits, batch):
        logits = torch.tensor(logits, dtype=dtype, requires_grad=True)
        tensors = {name: torch.tensor(x) for name, x in vars(batch).items() if x is not None}
        tensors = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
        return torch.autograd.grad(objective(logits.log_softmax(1), pg.Batch(**tensors)), logits)[0]

    return gradient


def gae(b, bug=None):
    real, goes_on = b.mask, ~b.terminated
    if bug == "the done flag is a step late":
        goes_on = ~b.terminated.roll(1, 1)
    if bug == "the flags are swapped":
        goes_on = ~b.truncated
    ahead = {
        "the bootstrap has no γ": b.next_values,
        "the bootstrap uses this step's value": GAMMA * b.values,
        "the bootstrap has γλ": GAMMA * LAM * b.next_values,
    }.get(bug, GAMMA * b.next_values)
    rewards = b.rewards.clamp(-1, 1) if bug == "rewards are clipped" else b.rewards
    deltas = rewards + ahead * goes_on - b.values
    if bug == "the whole TD target is masked":
        deltas = (rewards + ahead) * goes_on - b.values
    if bug != "the padding is not masked":
        deltas = deltas * real
    decay = {"λ is squared": GAMMA * LAM**2, "λ is 1 − λ": GAMMA * (1 - LAM)}.get(bug, GAMMA * LAM)
    result = deltas.clone()
    for t in reversed(range(real.shape[1] - (2 if bug == "the last column is skipped" else 1))):
        later = deltas if bug == "the trace is one step long" else result
        result[:, t] += decay * later[:, t + 1]
    return result + b.values if bug == "returns stand for advantages" else result


def ppo(bug=None, dtype=torch.float64):
    def objective(table, b):
        real, padded = b.mask, gae(b, bug)
        weights = padded[real]
        pool = padded if bug == "the padding counts in the mean and spread" else weights
        spread = pool.var() if bug == "the divisor is the variance" else pool.std()
        weights = (weights - pool.mean()) / (spread + 1e-8)
        gap = (table[b.observations, b.actions] - b.old_log_probs)[real]
        ratio = {"the ratio is upside down": 1 / gap.exp(), "the ratio has no exp": gap}.get(
            bug, gap.exp()
        )
        bounded = ratio.clamp(1 - CLIP, 1 + CLIP)
        if bug == "the log-ratio is clipped":
            bounded = gap.clamp(-CLIP, CLIP).exp()
        if bug == "the clip passes gradients through":
            bounded = ratio + (bounded - ratio).detach()
        terms = torch.min(ratio * weights, bounded * weights)
        if bug == "only the clipped term":
            terms = bounded * weights
        if bug == "the min is of the means":
            terms = torch.min((ratio * weights).mean(), (bounded * weights).mean())
        entropy = -(table.exp() * table).sum(1)[b.observations]
        if bug == "the entropy is −log π of the action":
            entropy = -table[b.observations, b.actions]
        entropy = entropy if bug == "the entropy counts the padding" else entropy[real]
        return terms.mean() + BONUS * entropy.mean()

    return differentiated(objective, dtype)


def grpo(bug=None, dtype=torch.float64):
    def objective(table, b):
        mask, log_pi, count = (
            b.mask * 1.0,
            table[b.observations, b.actions],
            int(b.groups.max()) + 1,
        )
        returns = b.rewards.sum(1).reshape(count, -1)
        if bug == "groups are read across":
            returns = b.rewards.sum(1).reshape(-1, count).T
        spread = returns.std(1, keepdim=True, correction=int(bug != "the spread has ddof 0"))
        if bug == "the spread is the whole batch's":
            spread = returns.std()
        centre = returns.mean(1, keepdim=True)
        if bug == "the baseline is the group's median":
            centre = returns.quantile(0.5, 1, keepdim=True)
        weights = (returns - centre) / (spread + 1e-4)
        weights = (weights.T if bug == "groups are read across" else weights).reshape(-1, 1)
        if bug == "the advantages are tiled":
            weights = weights[: len(weights) // count].repeat(count, 1)
        gap = log_pi - b.old_log_probs
        if bug == "the ratio is the product over the episode":
            gap = (gap * mask).sum(1, keepdim=True)
        ratio = gap.exp()
        terms = torch.min(ratio * weights, ratio.clamp(1 - CLIP, 1 + CLIP) * weights)
        reference = b.old_log_probs if bug == "the KL is to the old policy" else b.ref_log_probs
        gap = (reference - log_pi) * (-1 if bug == "k3's argument is negated" else 1)
        terms = terms - BETA * (-gap if bug == "k1" else gap.exp() - gap - 1)
        lengths = mask.sum(1) + (bug == "the lengths count one more")
        if bug == "the last token is masked":
            mask = mask * ~b.terminated
        return ((terms * mask).sum(1) / lengths).mean()

    return differentiated(objective, dtype)


PPO_BUGS = [
    "the done flag is a step late",
    "the flags are swapped",
    "the bootstrap has no γ",
    "the bootstrap uses this step's value",
    "the bootstrap has γλ",
    "rewards are clipped",
    "the whole TD target is masked",
    "the padding is not masked",
    "λ is squared",
    "λ is 1 − λ",
    "the last column is skipped",
    "the trace is one step long",
    "returns stand for advantages",
    "the padding counts in the mean and spread",
    "the divisor is the variance",
    "the ratio is upside down",
    "the ratio has no exp",
    "the log-ratio is clipped",
    "the clip passes gradients through",
    "only the clipped term",
    "the min is of the means",
    "the entropy is −log π of the action",
    "the entropy counts the padding",
]
GRPO_BUGS = [
    "groups are read across",
    "the spread has ddof 0",
    "the spread is the whole batch's",
    "the baseline is the group's median",
    "the advantages are tiled",
    "the ratio is the product over the episode",
    "the KL is to the old policy",
    "k3's argument is negated",
    "the lengths count one more",
    "the last token is masked",
]


def taken(table, b):
    return table[b.observations, b.actions] * b.mask


def by_episode(table, b):
    total = 0
    for e in range(len(b.mask)):
        G = 0
        for t in reversed(range(int(b.mask[e].sum()))):
            G = b.rewards[e, t] + GAMMA * G
            total = total + GAMMA**t * G * table[b.observations[e, t], b.actions[e, t]]
    return total / len(b.mask)


def discounted(b):
    return b.rewards * GAMMA ** torch.arange(b.mask.shape[1], dtype=torch.float64)


def past_scores(table, b):
    return (taken(table, b).cumsum(1) * discounted(b)).sum(1).mean()


def dice(table, b):
    scores = taken(table, b).cumsum(1)
    return ((scores - scores.detach()).exp() * discounted(b)).sum(1).mean()


def critic_as_baseline(table, b):
    to_go = discounted(b).flip(1).cumsum(1).flip(1)
    return (taken(table, b) * (to_go - b.values)).sum(1).mean()


def neighbour_as_baseline(table, b):
    returns = discounted(b).sum(1)
    return (taken(table, b).sum(1) * (returns - returns.roll(1))).mean()


def clip_by_sign(table, b):
    weights, ratio = gae(b), (table[b.observations, b.actions] - b.old_log_probs).exp()
    bounded = torch.where(weights > 0, ratio.clamp(max=1 + CLIP), ratio.clamp(min=1 - CLIP))
    return (bounded * weights)[b.mask].mean()


def pairwise_rloo(table, b):
    returns, peers = b.rewards.sum(1), b.groups[:, None] == b.groups
    weights = ((returns[:, None] - returns) * peers).sum(1) / (peers.sum(1) - 1)
    return (taken(table, b).sum(1) * weights).mean()


def minibatch():
    rng = np.random.default_rng(1)

    def objective(table, b):
        terms = taken(table, b).sum(1) * discounted(b).sum(1)
        return terms[rng.permutation(len(terms))[:2]].mean()

    return objective


GROUPS = {"batch_size": 8, "groups": 2}
RIGHT = {
    "PPO in float32": (ppo(dtype=torch.float32), {"target": PPO}),
    "GRPO in float32": (grpo(dtype=torch.float32), {"target": GRPO, **GROUPS}),
    "a loop over episodes": (differentiated(by_episode), {"gamma": GAMMA, "batch_size": 3}),
    "rewards times past scores": (differentiated(past_scores), {"target": pg.Target(GAMMA)}),
    "DiCE": (differentiated(dice), {"gamma": GAMMA, "batch_size": 5}),
    "a critic as the baseline": (differentiated(critic_as_baseline), {"gamma": GAMMA}),
    "a neighbour as the baseline": (
        differentiated(neighbour_as_baseline),
        {"gamma": GAMMA, "batch_size": 6},
    ),
    "a clip by the advantage's sign": (
        differentiated(clip_by_sign),
        {"target": pg.Target.ppo(GAMMA, lam=LAM, normalise=None), "batch_size": 4},
    ),
    "RLOO by pairs": (
        differentiated(pairwise_rloo),
        {"target": pg.Target.rloo(), "batch_size": 128, "groups": 2},
    ),
    "a random minibatch": (differentiated(minibatch()), {"gamma": GAMMA, "batch_size": 4}),
}
