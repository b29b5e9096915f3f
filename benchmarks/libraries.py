"""Audits of installed RL libraries: libraries.py [NAME ...]

    pip install stable-baselines3 torchrl rlax     and, elsewhere,     pip install verl trl

verl needs an older tensordict than TorchRL, so those two take separate environments. A library that
is not installed is left out.
"""

import sys
from collections import defaultdict
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import fastpg as pg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from checks.losses import differentiated

GROUPS = {"batch_size": 8, "groups": 2}
GAMMA, LAM = 0.99, 0.95


def stable_baselines3():
    from checks.agents import MergesFlags, first_update
    from stable_baselines3 import A2C, PPO

    yield "`A2C.learn`", "`a2c()`", pg.audit_agent(first_update(A2C, 4), pg.Target.a2c())
    yield "`PPO.learn`", "`ppo()`", pg.audit_agent(first_update(PPO, 4), pg.Target.ppo())
    merged = first_update(PPO, 4, wrap=MergesFlags)
    yield (
        "The same, behind a wrapper that merges the flags",
        "`ppo()`",
        pg.audit_agent(merged, pg.Target.ppo()),
    )


def torchrl():
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    table = torch.nn.Embedding(5, 3, dtype=torch.float64)
    actor = ProbabilisticActor(
        TensorDictModule(table, ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    estimator = GAE(gamma=GAMMA, lmbda=LAM, value_network=None)
    loss = ClipPPOLoss(actor, None, entropy_coeff=0.01, normalize_advantage=True, functional=False)

    def gradient(logits, b):
        def real(x):
            return torch.tensor(x[b.mask])

        table.weight.data = torch.tensor(logits)
        after = {
            "reward": b.rewards,
            "state_value": b.next_values,
            "terminated": b.terminated,
            "done": b.terminated | b.truncated,
        }
        steps = {
            "observation": real(b.observations),
            "action": real(b.actions),
            "action_log_prob": real(b.old_log_probs),
            "state_value": real(b.values)[:, None],
            "next": {name: real(x)[:, None] for name, x in after.items()},
        }
        parts = loss(estimator(TensorDict(steps, [int(b.mask.sum())])))
        return -torch.autograd.grad(parts["loss_objective"] + parts["loss_entropy"], table.weight)[
            0
        ]

    yield (
        "`GAE` and `ClipPPOLoss`",
        "`ppo(entropy=0.01)`",
        pg.audit(gradient, pg.Target.ppo(entropy=0.01)),
    )


def rlax():
    import jax
    import rlax

    @jax.jit
    @jax.grad
    def gradient(logits, b, values):
        gae = partial(rlax.truncated_generalized_advantage_estimation, lambda_=LAM)
        weights = jax.vmap(lambda r, d, v: gae(r, d, values=v))(
            b["rewards"], GAMMA * ~b["terminated"], values
        )
        ratio = jax.numpy.exp(
            jax.nn.log_softmax(logits)[b["observations"], b["actions"]] - b["old_log_probs"]
        )
        loss = rlax.clipped_surrogate_pg_loss(ratio.ravel(), (weights * b["mask"]).ravel(), 0.2)
        return -loss * b["mask"].size / b["mask"].sum()

    def function(logits, b):
        # rlax takes no mask, so the padding is made of steps whose TD error is 0.
        values = np.c_[b.values[:, 0], b.next_values]
        fields = {
            "rewards": np.where(b.mask, b.rewards, values[:, :-1]),
            "terminated": b.terminated | ~b.mask,
        }
        return gradient(logits, vars(b) | fields, values)

    yield (
        "Its GAE and `clipped_surrogate_pg_loss`",
        "`ppo(normalise=None)`",
        pg.audit(function, pg.Target.ppo(normalise=None)),
    )


def verl():
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig

    config = ActorConfig(
        strategy="fsdp", rollout_n=4, ppo_micro_batch_size_per_gpu=8, clip_ratio_c=1e9
    )

    def objective(penalty, table, b):
        log_pi, mask, mode = table[b.observations, b.actions], b.mask * 1.0, "seq-mean-token-mean"
        weights, _ = core_algos.compute_grpo_outcome_advantage(b.rewards, mask, b.groups.numpy())
        loss, _ = core_algos.compute_policy_loss_vanilla(
            b.old_log_probs, log_pi, weights, mask, mode, config
        )
        kl = core_algos.kl_penalty(log_pi, b.ref_log_probs, penalty)
        return -loss - 0.3 * core_algos.agg_loss(kl, mask, mode)

    for penalty in ("k2", "k3", "k1"):
        report = pg.audit(
            differentiated(partial(objective, penalty)), pg.Target.grpo(eps=1e-6, kl=0.3), **GROUPS
        )
        yield (
            f"GRPO without the dual clip, with {penalty} in the loss",
            "`grpo(eps=1e-6, kl=0.3)`",
            report,
        )


def trl():
    from accelerate import Accelerator
    from trl import GRPOTrainer

    def objective(loss_type, level, table, b):
        """The trainer's loss alone: its advantages are computed while it generates text."""
        log_pi, returns = table[b.observations, b.actions], b.rewards.sum(1).reshape(2, -1)
        weights = (returns - returns.mean(1, keepdim=True)) / (returns.std(1, keepdim=True) + 1e-8)
        trainer = SimpleNamespace(
            **settings,
            loss_type=loss_type,
            importance_sampling_level=level,
            _get_per_token_logps_and_entropies=lambda *_, **__: (log_pi, 0 * log_pi, None),
        )
        ids = dict.fromkeys(
            ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], b.mask * 1
        )
        inputs = ids | {"advantages": weights.ravel(), "old_per_token_logps": b.old_log_probs}
        return -GRPOTrainer._compute_loss(trainer, None, inputs)

    settings = {
        **dict.fromkeys(["use_vllm", "aux_loss_enabled", "_entropy_bonus_enabled", "beta"], 0),
        **dict.fromkeys(["top_entropy_quantile", "current_gradient_accumulation_steps"], 1),
        **dict.fromkeys(["epsilon_low", "epsilon_high"], 0.2),
        "off_policy_mask_threshold": None,
        "args": SimpleNamespace(delta=None),
        "model": SimpleNamespace(training=True),
        "accelerator": Accelerator(cpu=True),
        "_metrics": {"train": defaultdict(list)},
    }
    for loss_type, level, preset in [
        ("grpo", "token", "grpo"),
        ("grpo", "sequence", "gspo"),
        ("bnpo", "token", "grpo"),
    ]:
        report = pg.audit(
            differentiated(partial(objective, loss_type, level)),
            getattr(pg.Target, preset)(),
            **GROUPS,
        )
        yield (
            f'`GRPOTrainer`\'s loss `"{loss_type}"`, with a ratio for each {level}',
            f"`{preset}()`",
            report,
        )


def main(names):
    torch.set_num_threads(1)
    print("| Library | Code | Target | Verdict | Diagnosis |\n| --- | --- | --- | --- | --- |")
    for audits in (stable_baselines3, torchrl, rlax, verl, trl):
        name = audits.__name__
        if find_spec(name) and name in (names or [name]):
            for code, target, report in audits():
                lines = report.diagnosis.split("\nThe smallest batch")[0].split("\n")
                words = " ".join(x for x in lines if not x.startswith(("No fault", " ")))
                words += lines[-1][3:] + "." if words.endswith(":") else ""
                cells = f"{name} {version(name)}", code, target, report.verdict, words
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
