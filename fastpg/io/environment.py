"""Any problem as a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastpg.arguments import as_count
from fastpg.errors import needs, warn
from fastpg.exact.problem import Problem
from fastpg.model.criteria import horizon_of
from fastpg.model.mdp import data_of
from fastpg.model.sparse import Sparse

with needs("gymnasium"):
    import gymnasium
    from gymnasium.envs.registration import EnvSpec

UNAVAILABLE = 'An action was not available, so a random one was taken. See info["action_mask"].'


class ProblemEnv(gymnasium.Env):  # type: ignore[misc]
    """See `to_gymnasium`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.mdp, self.data = problem, problem.mdp, data_of(problem.mdp)
        self.observation_space = gymnasium.spaces.Discrete(self.mdp.n_observations)
        self.action_space = gymnasium.spaces.Discrete(self.mdp.n_actions)
        self.horizon, self.time = horizon_of(problem.criterion), 0
        self.state: int | None = None  # between episodes
        self.spec = EnvSpec("fastpg/Problem-v0", ProblemEnv, kwargs={"problem": problem})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.time = self._draw(self.mdp.start), 0
        return self._observe(self.state)

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        mdp, outcomes, state = self.mdp, self.data.outcomes, self.state
        if state is None:
            raise gymnasium.error.ResetNeeded("Call reset() first, and again after each episode.")
        action = as_count(
            "action",
            np.asarray(action).item() if np.size(action) == 1 else action,
            0,
            mdp.n_actions - 1,
        )
        reward, terminated = 0.0, True  # an episode that starts in a terminal state is empty
        if not mdp.terminal[state]:
            if not mdp.available[state, action]:
                warn(UserWarning(UNAVAILABLE))
                action = self._draw(mdp.available[state] * 1.0)
            pair = state * mdp.n_actions + action
            k = self._draw_from(outcomes, pair)
            varying, done, state = (
                self.data.varying_rewards,
                self.data.done,
                int(outcomes.column[k]),
            )
            reward = float(mdp.rewards.flat[pair] if varying is None else varying[k])
            terminated = bool(mdp.terminal[state] or (done is not None and done[k]))
        self.time += 1
        truncated = self.time == self.horizon and not terminated
        self.state = None if terminated or truncated else state
        observation, info = self._observe(state)
        return observation, reward, terminated, truncated, info

    def _draw(self, weights: Any) -> int:
        sums = np.cumsum(weights)
        return int(np.searchsorted(sums, self.np_random.random() * sums[-1], "right"))

    def _draw_from(self, rows: Sparse, row: int) -> int:
        return int(rows.start[row]) + self._draw(rows.value[rows.start[row] : rows.start[row + 1]])

    def _observe(self, state: int) -> tuple[int, dict[str, Any]]:
        rows, observation = self.data.observation_matrix, 0  # a terminal state may have none
        if rows.start[state] < rows.start[state + 1]:
            observation = int(rows.column[self._draw_from(rows, state)])
        return observation, {
            "state": state,
            "action_mask": self.mdp.available[state].astype(np.int8),
        }


class RecordingEnv(ProblemEnv):
    """Hands each episode to `record` as it starts: a list that grows by a tuple for each step."""

    def __init__(self, problem: Problem, record: Callable[[list[Any]], None], salt: Any) -> None:
        super().__init__(problem)
        self.record, self.salt, self.episode = record, int(salt), list[Any]()
        self.np_random = np.random.default_rng(salt)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        # An agent's fixed seed must not make every run the same.
        observation, info = super().reset(seed=None if seed is None else seed + self.salt)
        self.episode = [observation]
        self.record(self.episode)
        return observation, info

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        result = super().step(action)
        self.episode.append((int(np.asarray(action).item()), *result[:4]))
        return result
