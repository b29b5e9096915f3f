"""Linear algebra with one policy's transition matrix P_π, on whichever solver suits the model."""

from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np

from fastpg._kernels import exact, tables
from fastpg.arrays import BoolArray, FloatArray, IntArray, sums_by
from fastpg.errors import UnderflowError
from fastpg.solvers.choice import Solver, SolverChoice


class PolicySystem:
    """Vectors have one entry for each of the chain's n states; matrices have n rows.

    The policy is given by theta, or by probabilities that may rule actions out.
    """

    def __init__(
        self,
        solvers: SolverChoice,
        theta: FloatArray | None = None,
        probabilities: FloatArray | None = None,
        classes: IntArray | None = None,
        solver: Solver | None = None,
    ) -> None:
        self._spaces: dict[float, exact.Workspace] = {}
        self.solvers, self.compiled, self.model = solvers, solvers.compiled, solvers.compiled.model
        self.solver, self._theta, self._probabilities = (
            solver or solvers.current,
            theta,
            probabilities,
        )
        self._classes, self._lock = classes, Lock()
        self._anchored = np.zeros(self.model.n, bool)

    def __del__(self) -> None:
        for space in list(self._spaces.values())[:1]:  # its factors may serve the next call
            self.solver.engine.give_back(space)

    def space(self, discount: float | None = None) -> "exact.Workspace":
        """The workspace that holds the policy, and the factors at this discount."""
        discount = self.compiled.gamma if discount is None else discount
        if discount not in self._spaces:
            space = self._spaces[discount] = self.solver.engine.borrow()
            if self._theta is not None:
                space.load(self._theta)
            elif self._probabilities is not None:
                space.load_probabilities(self._probabilities)
        return self._spaces[discount]

    @cached_property
    def pi(self) -> FloatArray:
        """π(a|o)."""
        return self.space().probabilities()

    @cached_property
    def action_probabilities(self) -> FloatArray:
        """π(a|s)."""
        observation_matrix = self.model.observation_matrix
        return (
            observation_matrix.csr @ self.pi
            if self.model.noisy
            else self.pi[observation_matrix.column]
        )

    def ahead(self, x: FloatArray) -> FloatArray:
        """E[x(s′) | s, a], as (n, A), where x is 0 once the episode has ended."""
        model = self.model
        if x.size == model.n:
            means = self.solver.engine.ahead(x.ravel())
        else:
            means = model.outcomes.csr @ np.concatenate([x, np.zeros((1, *x.shape[1:]))])
        return means.reshape(model.n, model.actions, *x.shape[1:])

    def arrivals(self, mass: FloatArray) -> FloatArray:
        """The transpose of `ahead`: where a mass (n, A) on the pairs goes."""
        model = self.model
        return (self._backward @ mass.reshape(model.n * model.actions, *mass.shape[2:]))[:-1]

    @cached_property
    def _backward(self) -> Any:
        return self.model.outcomes.csr.T

    def solve_in_parts(
        self, b: FloatArray, discount: float, transposed: bool = False, tolerance: float = 1e-15
    ) -> tuple[FloatArray, Any]:
        """Solve (I − discount·P_π) x = b, or its transpose, as x = first + second."""
        anchored = self._anchored & (discount == 1)
        while True:
            rows = np.array(b.T, np.float64, order="C", ndmin=2)
            with self._lock:  # threads may share an evaluation, and so its workspace
                space = self.space(discount)
                space.factor(discount, anchored.view(np.uint8))
                levels = space.solve(rows, transposed, tolerance)
            if levels is not None:
                return (rows[0], levels[0]) if b.ndim == 1 else (rows.T, levels)
            self.solvers.stop_iterating()
            self.solver, self._spaces = self.solvers.current, {}

    def solve(self, b: FloatArray, discount: float, transposed: bool = False) -> FloatArray:
        if discount == 0:
            return b
        x, level = self.solve_in_parts(b, discount, transposed)
        if not np.isfinite(x).all():
            raise UnderflowError
        return x + level

    def inverse(self, discount: float) -> FloatArray:
        """(I − discount·P_π)⁻¹, dense, with each entry to its relative accuracy."""
        flows = discount * self.transitions
        return _inverse(flows[:, :-1], flows[:, -1] + (1 - discount))

    @cached_property
    def transitions(self) -> FloatArray:
        """P_π, dense, with a last column for the end."""
        outcomes = self.model.outcomes
        return tables.collapse(
            outcomes.start, outcomes.column, outcomes.value, self.action_probabilities
        )

    # Under average reward, one anchor in each recurrent class absorbs, which makes I − P_π regular.

    @property
    def classes(self) -> IntArray:
        return self.model.classes if self._classes is None else self._classes

    @cached_property
    def recurrent(self) -> BoolArray:
        return self.classes >= 0

    def class_sums(self, x: FloatArray) -> FloatArray:
        """Each recurrent state gets the sum of x over its class, and a transient one 0."""
        sums = sums_by(self.classes + 1, x)
        sums[0] = 0
        return sums[self.classes + 1]

    @cached_property
    def anchors(self) -> BoolArray:
        """A much visited state of each class, from which the others are soon reached."""
        self._anchor(np.zeros(self.model.n))
        visits = self.solve_in_parts(self.departures(), 1, True, 1e-8)[0]
        if not np.isfinite(visits).all():
            self._anchor(self.solve(self.recurrent.astype(np.float64), 1 - 1e-12, True))
        elif visits.max() > 100:
            self._anchor(visits)
        return self._anchored

    def _anchor(self, weight: FloatArray) -> None:
        order = np.argsort(-weight, kind="stable")
        labels, first = np.unique(self.classes[order], return_index=True)
        self._anchored = np.zeros(self.model.n, bool)
        self._anchored[order[first[labels >= 0]]] = True

    def departures(self) -> FloatArray:
        """Where the anchors lead in one step."""
        return self.arrivals(self.action_probabilities * self._anchored[:, None])

    @cached_property
    def stationary(self) -> FloatArray:
        """Each class's own stationary distribution."""
        _ = self.anchors
        visits = self.solve(self.departures(), 1, True)
        return self.per_class(visits, visits)

    def per_class(self, x: FloatArray, visits: FloatArray) -> FloatArray:
        """x over each class's total visits; 0 on transient states."""
        return np.divide(x, self.class_sums(visits), out=np.zeros(len(x)), where=self.recurrent)

    def limit(self, x: FloatArray, transposed: bool = False) -> FloatArray:
        """P*·x, where P* is the time average of the powers of P_π; or x·P*."""
        if transposed:
            _ = self.stationary
            absorbed = x if self.recurrent.all() else self.solve(x, 1, True) * self.anchors
            return self.stationary * self.class_sums(absorbed)
        means = self.class_sums(self.stationary * x)
        return means if self.recurrent.all() else self.solve(means * self.anchors, 1)

    def deviation(self, x: FloatArray, transposed: bool = False) -> FloatArray:
        """Σ_t (P_π^t − P*)·x, or the same of the transpose."""
        centred = x - self.limit(x, transposed)
        y = self.solve(centred * ~self.anchors, 1, transposed) * ~self.anchors
        return y - self.limit(y, transposed)


def _inverse(flows: FloatArray, leak: FloatArray) -> FloatArray:
    """Invert diag(leak + Σ flows) − flows by halves, adding and multiplying only."""
    n = len(leak)
    if n <= 64:
        return exact.invert(np.ascontiguousarray(flows), np.ascontiguousarray(leak))
    h = n // 2
    first = _inverse(flows[:h, :h], leak[:h] + flows[:h, h:].sum(1))
    onward, back = first @ flows[:h, h:], flows[h:, :h] @ first
    inverse = np.empty((n, n))
    inverse[h:, h:] = second = _inverse(
        flows[h:, h:] + flows[h:, :h] @ onward, leak[h:] + back @ leak[:h]
    )
    inverse[h:, :h] = second @ back
    inverse[:h, h:] = onward @ second
    inverse[:h, :h] = first + onward @ inverse[h:, :h]
    return inverse
