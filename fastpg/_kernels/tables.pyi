from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Ints: TypeAlias = NDArray[np.integer[Any]]

def supports_avx2() -> bool: ...
def compress(dense: _Floats) -> tuple[_Ints, _Ints, _Floats]: ...
def divide_rows(start: _Ints, value: _Floats, by: _Floats) -> None: ...
def row_means(start: _Ints, probability: _Floats, value: _Floats) -> _Floats: ...
def state_pattern(
    start: _Ints, column: _Ints, n: int, actions: int
) -> tuple[_Ints, _Ints, _Ints]: ...
def levels(start: _Ints, column: _Ints, sources: NDArray[np.uint8]) -> _Ints: ...
def equivalent_actions(
    start: _Ints, column: _Ints, probability: _Floats, reward: _Floats, reward_low: _Floats
) -> _Ints: ...
def collapse(start: _Ints, column: _Ints, value: _Floats, weight: _Floats) -> _Floats: ...
def round_trips(start: _Ints, column: _Ints, value: _Floats, back: _Floats) -> _Floats: ...
def returns(lengths: _Ints, rewards: _Floats, gamma: float) -> tuple[_Floats, _Floats]: ...
def net_inflow(start: _Ints, column: _Ints, probability: _Floats, mass: _Floats) -> _Floats: ...
def back_up(
    start: _Ints,
    column: _Ints,
    probability: _Floats,
    reward: _Floats,
    reward_low: _Floats,
    gamma: float,
    v: _Floats,
    v_low: _Floats,
    best: _Ints,
) -> None: ...
def group_into_fronts(
    start: _Ints, column: _Ints, most_fill: float
) -> tuple[_Ints, _Ints, _Ints] | None: ...
def postorder(parent: _Ints) -> _Ints: ...
def fill_fronts(
    start: _Ints,
    column: _Ints,
    front_of: _Ints,
    pivots: _Ints,
    children: _Ints,
    node_start: _Ints,
    node: _Ints,
    entry_start: _Ints,
    entry_row: _Ints,
    entry_column: _Ints,
) -> tuple[_Ints, int]: ...
