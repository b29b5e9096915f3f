"""Stable-Baselines3's agents, through their own `learn`, as functions for `audit_agent`."""

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv


class MergesFlags(gymnasium.Wrapper):
    """The old API's `done`."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


def first_update(algorithm, envs=1, steps=16, wrap=lambda env: env, **settings):
    if algorithm is PPO:
        settings |= {"n_epochs": 1, "batch_size": steps * envs}

    def gradient(make_env, logits, critic):
        vector = DummyVecEnv([lambda: wrap(make_env())] * envs)
        network = {"net_arch": [], "ortho_init": False}
        agent = algorithm(
            "MlpPolicy",
            vector,
            n_steps=steps,
            max_grad_norm=1e9,
            policy_kwargs=network,
            device="cpu",
            **settings,
        )
        # With no hidden layer, each head is a table over the one-hot observations.
        for head, table in [
            (agent.policy.action_net, logits.T),
            (agent.policy.value_net, critic[None]),
        ]:
            head.load_state_dict({"weight": torch.tensor(table), "bias": torch.zeros(len(table))})
        agent.learn(steps * envs)
        return -agent.policy.action_net.weight.grad.T

    return gradient
