"""Reading the columns of `MDP.from_outcomes`: one row for each outcome of an action."""

from typing import Any

import numpy as np

from fastpg.arguments import as_flags, as_floats, as_number
from fastpg.arrays import BoolArray, FloatArray
from fastpg.errors import ModelError
from fastpg.model import labels, validation
from fastpg.model.sparse import Sparse
from fastpg.resources import require_memory


class OutcomeTable:
    """After construction: the labels `states` and `actions`, and `terminal` and `available`."""

    def __init__(
        self,
        state: Any,
        action: Any,
        probability: Any,
        next_state: Any,
        reward: Any,
        done: Any,
        terminal: Any,
    ) -> None:
        state, action = labels.label_column("state", state), labels.label_column("action", action)
        next_state = labels.label_column("next_state", next_state)
        self.probability = as_floats("probability", probability)
        self.reward = as_floats("reward", reward)
        self.done = np.zeros(len(state), bool) if done is None else as_flags("done", done)
        _check_lengths(
            state=state,
            action=action,
            probability=self.probability,
            next_state=next_state,
            reward=self.reward,
            done=self.done,
        )
        validation.check_rewards(self.reward, lambda row: f"reward[{row}]")
        if isinstance(next_state, list):  # once the episode is done, any state will do
            for row in np.flatnonzero(self.done):
                if labels.is_blank(next_state[row]):
                    next_state[row] = labels.plain(state[row])
        self.states, (self.source, self.target) = labels.encode(state=state, next_state=next_state)
        self.actions, (self.action,) = labels.encode(action=action)
        S, A = len(self.states), len(self.actions)
        require_memory(64 * S * A, f"A model with {S:,} states and {A:,} actions")
        self.available = np.zeros((S, A), bool)
        self.available[self.source, self.action] = True

        listed = self._terminal_mask(terminal)
        has_rows = self.available.any(1)
        lost = ~(has_rows | listed)[self.target] & ~self.done
        if lost.any():
            row = lost.argmax()
            raise ModelError(
                f"next_state[{row}] is {self.states[self.target[row]]!r}, which has no rows of its "
                "own. Is the label mistyped? If it ends the episode, list it in `terminal`."
            )
        self.terminal = listed | ~has_rows

    def _terminal_mask(self, terminal: Any) -> BoolArray:
        states, rows = self.states, len(self.source)
        if isinstance(terminal, set | frozenset):
            terminal = list(terminal)
        elif labels.is_among(labels.plain(terminal), states):
            terminal = [terminal]
        listed = list(map(labels.plain, labels.label_column("terminal", terminal)))
        are_flags = bool(listed) and all(isinstance(x, bool) for x in listed)
        if are_flags and not isinstance(states[0], bool):
            could_be_rows = len(listed) == rows and not np.array_equal(self.source, np.arange(rows))
            if len(listed) != len(states) or could_be_rows:
                raise ModelError(
                    f"terminal has {len(listed)} flags, for {len(states)} states and {rows} rows. "
                    "Pass a flag for each row as `done`, or list the terminal states by label."
                )
            return np.array(listed)
        if len(listed) > 2 and all(labels.is_among(x, (0, 1)) for x in listed):
            raise ModelError("terminal looks like a mask of 0s and 1s. Pass it as booleans.")
        mask = np.zeros(len(states), bool)
        mask[labels.find("terminal", states, listed)] = True
        return mask

    def outcomes(self) -> tuple[Sparse, FloatArray, BoolArray | None]:
        """The outcomes that can happen, with their rewards, and their flags if any is done."""
        states, actions, (S, A) = self.states, self.actions, self.available.shape
        pair = self.source * A + self.action
        rows = np.flatnonzero(~validation.is_zero(self.probability) & ~self.terminal[self.source])
        rows = rows[np.argsort(pair[rows], kind="stable")]
        first = np.searchsorted(pair[rows], np.arange(S * A + 1))
        outcomes = validation.distributions(
            Sparse(first, self.target[rows], self.probability[rows], S),
            (self.available & ~self.terminal[:, None]).ravel(),
            lambda i: f"probability, for state {states[i // A]!r} and action {actions[i % A]!r},",
        )
        return outcomes, self.reward[rows], self.done[rows] if self.done.any() else None

    def start_distribution(self, start: Any) -> FloatArray | None:
        """From a label, or a mapping from labels to probabilities."""
        if start is None:
            return None
        shares = list(start.items()) if hasattr(start, "items") else [(start, 1.0)]
        where = labels.find("start", self.states, [labels.plain(label) for label, _ in shares])
        distribution = np.zeros(len(self.states))
        distribution[where] = [as_number(f"start[{label!r}]", p, 0) for label, p in shares]
        return distribution


def _check_lengths(**columns: Any) -> None:
    count = len(columns["state"])
    for name, column in columns.items():
        shape = column.shape if isinstance(column, np.ndarray) else (len(column),)
        if shape != (count,) or not count:
            raise ModelError(
                f"{name} has shape {shape}, but each column needs one entry for each of "
                f"the {count} rows of state, and there must be at least one."
            )
