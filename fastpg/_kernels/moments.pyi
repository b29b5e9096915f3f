from fastpg._kernels.inputs import Floats, Model, Rows

def residuals(
    model: Model,
    gamma: float,
    here: Floats,
    ahead: Floats,
    gain: Floats | None,
    carry: Floats | None = None,
    noise: Floats | None = None,
) -> Floats: ...
def return_chances(
    model: Model, transitions: Floats | Rows, negligible: Floats, workers: int
) -> Floats: ...
def cross_moments(
    model: Model,
    flow: Floats,
    drift_flow: Floats,
    noise: Floats,
    terms: Floats,
    discounts: tuple[float, float, float],
    workers: int,
) -> Floats: ...
