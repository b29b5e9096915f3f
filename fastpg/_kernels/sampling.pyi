from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float64]
_Ints: TypeAlias = NDArray[np.integer[Any]]

class Sampler:
    def __init__(
        self,
        model: Any,
        table: Any,
        start: _Floats,
        pi: _Floats,
        choice: _Floats,
        bonus: _Floats | None,
        posterior: Any,
        key: str,
        plan: Any,
    ) -> None: ...
    def estimate(
        self, seeds: _Ints, first: _Ints, workers: int, rule: Any, scored: int
    ) -> _Floats: ...
    def lengths(self, seeds: _Ints, first: _Ints, workers: int) -> _Ints: ...
    def episodes(
        self, seeds: _Ints, first: _Ints, workers: int, place: _Ints, label: _Ints, arrival: _Ints
    ) -> tuple[_Ints, _Ints, _Ints, _Ints, _Floats, NDArray[np.bool_]]: ...

class Learner:
    def __init__(
        self, model: Any, table: Any, limit: int, gamma: float, entropy: float
    ) -> None: ...
    def reinforce(
        self,
        thetas: _Floats,
        seeds: _Ints,
        step_sizes: _Floats,
        record_at: _Ints,
        workers: int,
        rule: Any,
        episodes: int,
        group: int,
        most: int,
        lazily: bool,
        endless: _Ints,
    ) -> _Floats: ...
    def actor_critic(
        self,
        thetas: _Floats,
        seeds: _Ints,
        step_sizes: _Floats,
        record_at: _Ints,
        workers: int,
        features: Any,
        critic_step_sizes: _Floats,
        critics: _Floats,
        memories: _Floats,
        average: bool,
    ) -> _Floats: ...

def credit_recorded(
    rule: Any,
    lengths: _Ints,
    rewards: _Floats,
    cells: _Ints,
    keys: _Ints,
    following: _Floats,
    size: int,
) -> _Floats: ...
def residuals(
    model: Any,
    gamma: float,
    here: _Floats,
    ahead: _Floats,
    gain: _Floats | None,
    carry: _Floats | None = None,
    noise: _Floats | None = None,
) -> _Floats: ...
def return_chances(model: Any, transitions: Any, negligible: _Floats, workers: int) -> _Floats: ...
def cross_moments(
    model: Any,
    flow: _Floats,
    drift_flow: _Floats,
    noise: _Floats,
    terms: _Floats,
    discounts: tuple[float, float, float],
    workers: int,
) -> _Floats: ...
