from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Ints: TypeAlias = NDArray[np.integer[Any]]

LANES: int
DENSE_BY_BLAS: int

class Wanted(IntEnum):
    OBJECTIVE_ONLY = 0
    GRADIENT = 1
    DETAILS = 2
    ADVANTAGE = 3

class Status(IntEnum):
    ACCEPTED = 0
    IMPROVABLE = 1
    INACCURATE = 2
    NOT_FINITE = 3
    BAD_THETA = 4
    NO_MEMORY = 5

class Field(IntEnum):
    OBJECTIVE = 0
    OBJECTIVE_ERROR = 1
    OBJECTIVE_SIZE = 2
    GRADIENT_SIZE = 3
    GRADIENT_ERROR = 4
    TERM_SIZE = 5
    TERM_ERROR = 6
    ADVANTAGE_SIZE = 7
    ADVANTAGE_ERROR = 8
    UNIT_TERM = 9
    OCCUPANCY_NOISE = 10
    VALUE_NOISE = 11
    STATUS = 12
    FIELDS = 13

class Workspace:
    def load(self, theta: _Floats) -> None: ...
    def load_probabilities(self, pi: _Floats) -> None: ...
    def probabilities(self) -> _Floats: ...
    def factor(self, discount: float, lost: float, anchored: NDArray[np.uint8]) -> None: ...
    def solve(self, rows: _Floats, transposed: bool, tolerance: float) -> _Floats | None: ...
    def shape_rewards(
        self, potential: _Floats, gain: _Floats, paid: bool
    ) -> tuple[_Floats, ...]: ...
    def residual(self, b: _Floats, x: _Floats, transposed: bool) -> tuple[_Floats, _Floats]: ...
    def conclude(
        self,
        q: _Floats,
        q_error: _Floats,
        weight: _Floats,
        weight_error: _Floats,
        objective: _Floats,
        wanted: Wanted,
    ) -> tuple[_Floats, _Floats, _Floats]: ...
    def careful(self, wanted: Wanted) -> tuple[_Floats, ...]: ...
    def sweep(self, table: _Floats) -> None: ...

class Engine:
    def __init__(
        self, compiled: Any, plan: Any, budget: int, rounding: float, objective_tolerance: float
    ) -> None: ...
    def new_workspace(self, wide: bool = False) -> Workspace: ...
    def ahead(self, x: _Floats) -> _Floats: ...
    def evaluate_small(
        self, theta: object, with_gradient: bool
    ) -> tuple[float, _Floats] | None: ...
    def run(
        self,
        thetas: _Floats,
        wanted: Wanted,
        in_lanes: bool,
        chunk: int,
        workers: int,
        threads: int,
    ) -> tuple[Any, ...]: ...
    def ascend(
        self,
        thetas: _Floats,
        step_sizes: _Floats,
        record_at: _Ints,
        tolerance: float,
        natural: bool,
        in_lanes: bool,
        workers: int,
    ) -> tuple[_Floats, _Ints, _Floats]: ...

def invert(flows: _Floats, leak: _Floats) -> _Floats: ...
