"""The compiled problem, the choice of solver, and the ladder of accuracy."""
