from fastpg._kernels.inputs import Ints

def group_into_fronts(
    start: Ints, column: Ints, most_fill: float
) -> tuple[Ints, Ints, Ints] | None: ...
def postorder(parent: Ints) -> Ints: ...
def fill_fronts(
    start: Ints,
    column: Ints,
    front_of: Ints,
    pivots: Ints,
    children: Ints,
    node_start: Ints,
    node: Ints,
    entry_start: Ints,
    entry_row: Ints,
    entry_column: Ints,
) -> tuple[Ints, int]: ...
