"""The choice between elimination and iteration, which the user never has to make."""

import math
from functools import cached_property

from fastpg._kernels import exact
from fastpg.resources import cpu_count, require_memory
from fastpg.solvers.compiled import SMALL, CompiledProblem
from fastpg.solvers.plan import Plan, plan_elimination


class Solver:
    """A compiled engine with one solver, and what is needed to spread work over it."""

    def __init__(
        self, compiled: CompiledProblem, plan: Plan | None = None, budget: int = 0
    ) -> None:
        n, outcomes = compiled.model.n, compiled.model.outcomes
        self.iterative, self.uses_blas = budget > 0, False
        self.cost, scratch = compiled.cost, compiled.table.size * 4 + len(outcomes) * 4
        # Rounding grows as the square root of the number of terms that meet in one entry.
        self.rounding = 6 + math.sqrt(len(outcomes.value) / len(outcomes)) / 2
        if compiled.horizon:
            scratch += compiled.horizon * n + compiled.flows
        elif budget:
            self.cost += 60 * compiled.flows
        else:
            front = plan.largest if plan else n
            self.cost += plan.cost if plan else n**3 / 3
            self.rounding = max(8, (2 if plan else 1.2) * math.sqrt(front))
            self.uses_blas = front >= exact.DENSE_BY_BLAS
            scratch += plan.factor_size if plan else n * n
        require_memory(
            8 * (scratch + compiled.dense * (len(outcomes) + n) * n), f"Solving for {n:,} states"
        )
        # Under average reward, an iteration's bound grows with the time between visits to state 0.
        self.needs_refining = (
            budget and compiled.class_count and (outcomes.column == 0).mean() < 0.01
        )
        self.suits_lanes = not budget and scratch < (2**20 if plan or compiled.horizon else 2**16)
        self.engine = exact.Engine(compiled, plan, budget, self.rounding)

    def spread(self, runs: int, steps: int = 1) -> tuple[bool, int, int]:
        """For this many policies: whether to use lanes, threads across them, and threads in one."""
        in_lanes = self.suits_lanes and runs > 1
        if runs * steps * self.cost < 2e6:  # a thread would take longer to start than to help
            return in_lanes, 1, 1
        if runs == 1 or (self.uses_blas and not in_lanes) or self.cost > 2e8:
            return in_lanes, 1, cpu_count() if self.iterative or self.cost > 2e7 else 1
        return in_lanes, cpu_count(), 1


class SolverChoice:
    """Iterates where that might beat elimination, and eliminates for good once it has not."""

    def __init__(self, compiled: CompiledProblem) -> None:
        self.compiled = compiled
        n = compiled.model.n
        # Elimination costs about as much as this many products with the flows and their transpose.
        cost = min(n**3 / 3, 15.0 * compiled.breadth**3) + 1500 * n
        budget = int(min(cost / (compiled.flows * (1.5 if compiled.dense else 4) + 80 * n), 20_000))
        worth_trying = (
            not compiled.horizon and n > SMALL and budget >= (40 if compiled.dense else 60)
        )
        # Under average reward an iteration needs refining, which takes several solves more.
        worth_trying &= not compiled.class_count or (budget >= 300 and not compiled.dense)
        self.current = Solver(compiled, budget=budget) if worth_trying else self.direct

    @cached_property
    def direct(self) -> Solver:
        compiled, n = self.compiled, self.compiled.model.n
        if (
            compiled.horizon
            or compiled.dense
            or n <= 64
            or len(compiled.pattern.column) > n * n / 8
        ):
            return Solver(compiled)
        plan = plan_elimination(compiled.pattern, compiled.neighbours)
        return Solver(compiled, plan if plan.cost < n**3 / 4 else None)

    def stop_iterating(self) -> None:
        self.current = self.direct
