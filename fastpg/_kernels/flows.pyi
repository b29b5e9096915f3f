from fastpg._kernels.inputs import Floats, Ints

def collapse(start: Ints, column: Ints, value: Floats, weight: Floats) -> Floats: ...
def round_trips(start: Ints, column: Ints, value: Floats, back: Floats) -> Floats: ...
def net_inflow(start: Ints, column: Ints, probability: Floats, mass: Floats) -> Floats: ...
def back_up(
    start: Ints,
    column: Ints,
    probability: Floats,
    reward: Floats,
    reward_low: Floats,
    gamma: float,
    v: Floats,
    v_low: Floats,
    best: Ints,
) -> None: ...
