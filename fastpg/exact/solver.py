"""Ten digits or a warning: try the fast path, and then ever more careful ones."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from fastpg._kernels import exact
from fastpg.arguments import FloatArray, require_memory
from fastpg.errors import TooLargeError, UnderflowError, warn_of_accuracy
from fastpg.exact.dynamics import Dynamics
from fastpg.exact.engines import Methods
from fastpg.exact.layout import Layout
from fastpg.exact.refinement import Refinement, Solution

Field: TypeAlias = exact.Field
Status: TypeAlias = exact.Status
Wanted: TypeAlias = exact.Wanted
STATUS = int(Field.STATUS)
CAREFUL_LIMIT = 4096  # the careful path takes 32·n² bytes, and a minute, at this many states


def solve(methods: Methods, thetas: FloatArray, wanted: Wanted) -> Solution:
    """Evaluate each row of `thetas`. Fields that were not wanted are None."""
    layout, method, runs = methods.layout, methods.current, len(thetas)
    if runs > 1:
        each = (
            3 * layout.table.mask.size + layout.chain.reward.size if wanted >= Wanted.DETAILS else 0
        )
        require_memory(8 * runs * (layout.table.size + each + 10), f"A batch of {runs:,} policies")
    in_lanes, workers, threads = method.spread(runs)
    chunk = (
        exact.LANES * max(1, min(int(2e5 / method.cost), runs // (8 * workers))) if in_lanes else 1
    )
    if layout.recurrent is None and (not method.needs_refining or wanted == Wanted.OBJECTIVE_ONLY):
        solution = Solution(*method.engine.run(thetas, wanted, in_lanes, chunk, workers, threads))
    else:
        layout.table.check(thetas.reshape(runs, *layout.table.shape))
        solution = _unsolved(layout, runs)
    status = solution.report[:, STATUS]
    if not layout.careful_first and status.any() and Status.BAD_THETA not in status:
        for i in np.flatnonzero(status):
            _improve(methods, thetas[i], wanted, solution, int(i))
    return solution


def _unsolved(layout: Layout, runs: int) -> Solution:
    table, chain = layout.table, layout.chain
    shapes = [
        (Field.FIELDS,),
        (table.size,),
        table.mask.shape,
        (chain.n,),
        (chain.n,),
        chain.reward.shape,
    ]
    solution = Solution(*(np.zeros((runs, *shape)) for shape in shapes))
    solution.report[:, STATUS] = Status.NOT_FINITE
    return solution


def _improve(methods: Methods, theta: FloatArray, wanted: Wanted, batch: Solution, i: int) -> None:
    """Replace row i of the batch with the best that the slower paths give."""
    report = batch.report[i]
    with np.errstate(all="ignore"):
        for better in _attempts(methods, theta, wanted, report):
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
    methods: Methods, theta: FloatArray, wanted: Wanted, report: FloatArray
) -> Iterator[Solution]:
    layout, n = methods.layout, methods.layout.chain.n
    dynamics = Dynamics(methods, theta)
    with suppress(UnderflowError):
        yield Refinement(dynamics, wanted).solution()
    if report[STATUS] <= Status.IMPROVABLE and report[Field.TERM_ERROR] < report[Field.TERM_SIZE]:
        return
    if dynamics.method.iterative and min(n, 3 * layout.breadth) < 2 * CAREFUL_LIMIT:
        with suppress(UnderflowError, TooLargeError):
            yield Refinement(Dynamics(methods, theta, method=methods.direct), wanted).solution()
    if n <= CAREFUL_LIMIT:
        require_memory(32 * n * n, f"The careful path for {n:,} states")
        yield Solution(*dynamics.space().careful(wanted))


def answer_for(report: FloatArray, theta: FloatArray, layout: Layout) -> None:
    """Raise or warn for the worst of these reports."""
    status = report[:, STATUS]
    worst = float(status.max(initial=0))
    if worst == Status.BAD_THETA:
        layout.table.check(theta)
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
