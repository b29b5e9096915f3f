"""Ten digits or a warning: try the fast path, and then ever more careful ones."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from fastpg._kernels import exact
from fastpg.arrays import FloatArray
from fastpg.errors import TooLargeError, UnderflowError, warn_of_accuracy
from fastpg.resources import require_memory
from fastpg.solvers.choice import SolverChoice
from fastpg.solvers.compiled import CompiledProblem
from fastpg.solvers.refinement import Refinement, Solution
from fastpg.solvers.system import PolicySystem

Field: TypeAlias = exact.Field
Status: TypeAlias = exact.Status
Wanted: TypeAlias = exact.Wanted
STATUS = int(Field.STATUS)
CAREFUL_LIMIT = 4096  # the careful path takes 32·n² bytes, and a minute, at this many states


def solve(solvers: SolverChoice, thetas: FloatArray, wanted: Wanted) -> Solution:
    """Evaluate each row of `thetas`. Fields that were not wanted are None."""
    compiled, solver, runs = solvers.compiled, solvers.current, len(thetas)
    if runs > 1:
        each = (
            3 * compiled.table.mask.size + compiled.model.reward.size
            if wanted >= Wanted.DETAILS
            else 0
        )
        require_memory(
            8 * runs * (compiled.table.size + each + 10), f"A batch of {runs:,} policies"
        )
    in_lanes, workers, threads = solver.spread(runs)
    chunk = (
        exact.LANES * max(1, min(int(2e5 / solver.cost), runs // (8 * workers))) if in_lanes else 1
    )
    if compiled.recurrent is None and (
        not solver.needs_refining or wanted == Wanted.OBJECTIVE_ONLY
    ):
        solution = Solution(*solver.engine.run(thetas, wanted, in_lanes, chunk, workers, threads))
    else:
        compiled.table.check(thetas.reshape(runs, *compiled.table.shape))
        solution = _unsolved(compiled, runs)
    status = solution.report[:, STATUS]
    if not compiled.careful_first and status.any() and Status.BAD_THETA not in status:
        for i in np.flatnonzero(status):
            _improve(solvers, thetas[i], wanted, solution, int(i))
    return solution


def _unsolved(compiled: CompiledProblem, runs: int) -> Solution:
    table, model = compiled.table, compiled.model
    shapes = [
        (Field.FIELDS,),
        (table.size,),
        table.mask.shape,
        (model.n,),
        (model.n,),
        model.reward.shape,
    ]
    solution = Solution(*(np.zeros((runs, *shape)) for shape in shapes))
    solution.report[:, STATUS] = Status.NOT_FINITE
    return solution


def _improve(
    solvers: SolverChoice, theta: FloatArray, wanted: Wanted, batch: Solution, i: int
) -> None:
    """Replace row i of the batch with the best that the slower paths give."""
    report = batch.report[i]
    with np.errstate(all="ignore"):
        for better in _attempts(solvers, theta, wanted, report):
            status, error = better.report[STATUS], better.report[Field.TERM_ERROR]
            if status < report[STATUS] or (
                status == report[STATUS] and error < report[Field.TERM_ERROR]
            ):
                for table, row in zip(batch, better, strict=True):
                    if table is not None:
                        table[i] = row
            if report[STATUS] == Status.ACCEPTED:
                return


def _attempts(
    solvers: SolverChoice, theta: FloatArray, wanted: Wanted, report: FloatArray
) -> Iterator[Solution]:
    compiled, n = solvers.compiled, solvers.compiled.model.n
    system = PolicySystem(solvers, theta)
    with suppress(UnderflowError):
        yield Refinement(system, wanted).solution()
    if report[STATUS] <= Status.IMPROVABLE and report[Field.TERM_ERROR] < report[Field.TERM_SIZE]:
        return
    if system.solver.iterative and min(n, 3 * compiled.breadth) < 2 * CAREFUL_LIMIT:
        with suppress(UnderflowError, TooLargeError):
            yield Refinement(PolicySystem(solvers, theta, solver=solvers.direct), wanted).solution()
    if n <= CAREFUL_LIMIT:
        require_memory(32 * n * n, f"The careful path for {n:,} states")
        yield Solution(*system.space().careful(wanted))


def raise_or_warn(report: FloatArray, theta: FloatArray, compiled: CompiledProblem) -> None:
    """Raise or warn for the worst of these reports."""
    status = report[:, STATUS]
    worst = float(status.max(initial=0))
    if worst == Status.BAD_THETA:
        compiled.table.check(theta)
    if worst == Status.NO_MEMORY:
        raise TooLargeError("The careful path could not get its memory.")
    if worst >= Status.NOT_FINITE:
        raise UnderflowError
    if worst == Status.INACCURATE:
        rough = report[status == worst]
        size, error = rough[:, Field.TERM_SIZE], rough[:, Field.TERM_ERROR]
        i = int(np.argmin(size / error))
        some = f" for {len(rough):,} of {len(report):,} policies" * (len(report) > 1)
        warn_of_accuracy(
            f"The gradient may have fewer than ten correct digits{some}: its estimated error is "
            f"{rough[i, Field.GRADIENT_ERROR]:.1e}, and its largest entry "
            f"{rough[i, Field.GRADIENT_SIZE]:.1e}."
        )
