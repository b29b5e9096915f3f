"""Exact quantities: the objective, its derivatives, and the optimum."""
