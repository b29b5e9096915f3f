"""The finite Markov decision process."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastpg._kernels import tables
from fastpg.arguments import as_flags, as_floats, as_number, place
from fastpg.arrays import BoolArray, FloatArray, Immutable, frozen
from fastpg.errors import ModelError
from fastpg.model import labels, validation
from fastpg.model.sparse import Sparse
from fastpg.resources import require_memory


class MDP(Immutable):
    """A finite MDP with S states and A actions. It is immutable and owns a copy of its data.

    transitions: (S, A, S), or SciPy sparse (S·A, S) with row s·A + a.
    rewards: (S, A), (S, A, S), sparse (S·A, S), or (S,) paid on leaving a state.
    start: a distribution (S,) or one state; by default uniform over the non-terminal states.
    terminal: states, or a boolean mask (S,). Arriving there ends the episode.
    available: boolean (S, A). An action that is not available has probability 0.
    observations: what the policy sees: integers (S,), or probabilities (S, O).

    `states`, `actions` and `observations` list the labels, which are indices unless the model
    came with names. Distributions within 1e-4 of summing to 1 are renormalised.
    """

    n_states: int
    n_actions: int
    n_observations: int
    states: Sequence[Hashable]
    actions: Sequence[Hashable]
    observations: Sequence[Hashable]
    start: FloatArray
    terminal: BoolArray
    available: BoolArray
    rewards: FloatArray  # the mean of each pair

    _reward_low: FloatArray  # what rounding took from `rewards`
    _outcomes: Sparse  # no rows for terminal states and unavailable actions
    _outcome_reward: FloatArray | None
    _done: BoolArray | None
    _sight: Sparse
    _sees_states: bool
    _mask: BoolArray  # `available`, by observation

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        start: ArrayLike | None = None,
        *,
        terminal: ArrayLike = (),
        available: ArrayLike | None = None,
        observations: Any = None,
    ) -> None:
        matrix, S, A = validation.transition_rows(transitions)
        outcomes = Sparse.of("transitions", matrix)
        ends = validation.terminal_mask(terminal, S)
        allowed = validation.available_mask(available, ends, A)
        used = allowed & ~ends[:, None]
        if not used.all():
            outcomes = outcomes.filtered(np.repeat(used.ravel(), outcomes.lengths))
        outcomes = validation.distributions(
            outcomes,
            used.ravel(),
            lambda pair: place("transitions", divmod(pair, A)),
            lambda total: validation.transition_advice(matrix, A, total),
        )
        paid, by_outcome = validation.rewards_of(rewards, outcomes, used, ends)
        self._set(outcomes, paid, by_outcome, None, ends, allowed, start, observations)

    def _set(
        self,
        outcomes: Sparse,
        paid: FloatArray,
        by_outcome: bool,
        done: BoolArray | None,
        terminal: BoolArray,
        available: BoolArray,
        start: Any,
        observations: Any,
    ) -> None:
        S, A = available.shape
        observation_matrix = validation.observation_rows(observations, terminal, A)
        if by_outcome:
            mean, low = tables.row_means(outcomes.start, outcomes.value, paid)
        else:
            mean, low = paid, np.zeros(S * A)
        vars(self).update(
            n_states=S,
            n_actions=A,
            n_observations=observation_matrix.width,
            states=range(S),
            actions=range(A),
            observations=range(observation_matrix.width),
            start=frozen(validation.start_distribution(start, terminal)),
            terminal=frozen(terminal),
            available=frozen(available),
            rewards=frozen(mean.reshape(S, A)),
            _reward_low=low.reshape(S, A),
            _outcomes=outcomes,
            _outcome_reward=paid if by_outcome else None,
            _done=done,
            _sight=observation_matrix,
            _sees_states=observations is None,
            _mask=validation.mask_by_observation(observation_matrix, available, terminal),
        )

    @classmethod
    def from_outcomes(
        cls,
        state: Any,
        action: Any,
        probability: ArrayLike,
        next_state: Any,
        reward: ArrayLike,
        done: ArrayLike | None = None,
        *,
        start: Any = None,
        terminal: Any = (),
    ) -> "MDP":
        """Build a model from equal-length columns, one row for each outcome of an action.

        States and actions may be labels; `states` and `actions` list them, sorted. `start` is a
        label or a mapping from labels to probabilities, and `terminal` a list of labels. A pair
        with no rows is unavailable. Each row keeps its own reward and its own `done` flag.
        """
        columns = {
            "state": labels.label_column("state", state),
            "action": labels.label_column("action", action),
            "probability": as_floats("probability", probability),
            "next_state": labels.label_column("next_state", next_state),
            "reward": as_floats("reward", reward),
        }
        count = len(columns["state"])
        columns["done"] = np.zeros(count, bool) if done is None else as_flags("done", done)
        for name, column in columns.items():
            shape = column.shape if isinstance(column, np.ndarray) else (len(column),)
            if shape != (count,) or not count:
                raise ModelError(
                    f"{name} has shape {shape}, but each column needs one entry for each of "
                    f"the {count} rows of state, and there must be at least one."
                )
        validation.check_rewards(columns["reward"], lambda row: f"reward[{row}]")
        states, (source, target) = labels.encode(
            state=columns["state"], next_state=columns["next_state"]
        )
        actions, (choice,) = labels.encode(action=columns["action"])
        S, A = len(states), len(actions)
        require_memory(64 * S * A, f"A model with {S:,} states and {A:,} actions")

        ends = np.zeros(S, bool)
        if isinstance(terminal, set | frozenset):
            terminal = list(terminal)
        elif labels.is_among(terminal, states):
            terminal = [terminal]
        ends[labels.find("terminal", states, labels.label_column("terminal", terminal))] = True
        available = np.zeros((S, A), bool)
        available[source, choice] = True
        lost = np.logical_not(available.any(1) | ends)[target] & ~columns["done"]
        if lost.any():
            row = lost.argmax()
            raise ModelError(
                f"next_state[{row}] is {states[target[row]]!r}, which has no rows of its own. "
                "Is the label mistyped? If it ends the episode, list it in `terminal`."
            )
        ends |= ~available.any(1)

        pair = source * A + choice
        rows = np.flatnonzero((columns["probability"] != 0) & ~ends[source])
        rows = rows[np.argsort(pair[rows], kind="stable")]
        first = np.searchsorted(pair[rows], np.arange(S * A + 1))
        outcomes = validation.distributions(
            Sparse(first, target[rows], columns["probability"][rows], S),
            (available & ~ends[:, None]).ravel(),
            lambda i: f"probability, for state {states[i // A]!r} and action {actions[i % A]!r},",
        )
        mdp = cls.__new__(cls)
        flags = columns["done"][rows] if columns["done"].any() else None
        start = _start_by_label(start, states)
        mdp._set(outcomes, columns["reward"][rows], True, flags, ends, available, start, None)
        return mdp._label(states, actions, states)

    def _label(self, *names: Sequence[Hashable]) -> "MDP":
        vars(self).update(zip(["states", "actions", "observations"], names, strict=True))
        return self

    @property
    def transitions(self) -> Any:
        """A SciPy sparse copy (S·A, S), with empty rows where no action is taken."""
        matrix = self._outcomes.csr.copy()
        matrix.sum_duplicates()
        return matrix

    def __repr__(self) -> str:
        parts = [f"{self.n_states:,} states", f"{self.n_actions:,} actions"]
        parts += [f"{self.n_observations:,} observations"] * (not self._sees_states)
        parts += [f"{self.terminal.sum():,} terminal"] * bool(self.terminal.any())
        return f"MDP({', '.join(parts)})"


def _start_by_label(start: Any, states: Sequence[Hashable]) -> FloatArray | None:
    if start is None:
        return None
    shares = dict(start.items()) if hasattr(start, "items") else None
    where = labels.find("start", states, [start] if shares is None else list(shares))
    distribution = np.zeros(len(states))
    distribution[where] = (
        1 if shares is None else [as_number(f"start[{k!r}]", p, 0) for k, p in shares.items()]
    )
    return distribution
