"""The scores ψ(o, a) = ∇ log π(a|o)."""

from typing import Any

import numpy as np
import scipy.sparse

from fastpg.arrays import FloatArray
from fastpg.model.policies import PolicyTable
from fastpg.model.sparse import Sparse
from fastpg.resources import require_memory


def centred(pi: FloatArray, x: FloatArray) -> FloatArray:
    """x (..., O, A) less its mean under π, accurate for the likeliest action too."""
    x = x - x[..., np.arange(len(pi)), pi.argmax(1), None]
    x -= np.einsum("...oa,oa->...o", x, pi)[..., None]
    return x


def others(x: FloatArray) -> FloatArray:
    """For each action, the sum of x over the other actions. For π it is 1 − π, to every digit."""
    sums = np.zeros(x.shape)
    np.cumsum(x[..., :-1], -1, out=sums[..., 1:])
    sums[..., -2::-1] += np.cumsum(x[..., :0:-1], -1)
    return sums


def weighted_scores(pi: FloatArray, weights: FloatArray, power: int = 1) -> FloatArray:
    """Σ_a weights(o, a)·ψ(o, a)^power, with respect to the logits, for tables (..., O, A)."""
    return weights * others(pi) ** power + others(weights) * (-pi) ** power


def squared_norms(table: PolicyTable, pi: FloatArray) -> FloatArray:
    """‖ψ(o, a)‖², as (O, A)."""
    if table.features is None:
        return others(pi) ** 2 + others(pi**2)
    psi = score_matrix(table, pi)
    return np.asarray((psi * psi).sum(1)).reshape(pi.shape)


def score_blocks(pi: FloatArray) -> FloatArray:
    """∂ log π(a|o) / ∂ logit(o, b), as (O, A, A)."""
    O, A = pi.shape
    require_memory(40 * O * A * A, f"The scores of {A:,} actions")
    return centred(pi, np.broadcast_to(np.eye(A)[:, None], (A, O, A))).transpose(1, 2, 0)


def score_matrix(table: PolicyTable, pi: FloatArray) -> Any:
    """ψ as a dense or sparse matrix (O·A, K)."""
    O, A = pi.shape
    if isinstance(table.features, np.ndarray):
        by_feature = table.features.reshape(O, A, -1).transpose(2, 0, 1)
        return centred(pi, by_feature).transpose(1, 2, 0).reshape(O * A, -1)
    blocks = score_blocks(pi)
    column = np.broadcast_to(np.arange(O * A).reshape(O, 1, A), blocks.shape)
    by_logit = Sparse(np.arange(O * A + 1) * A, column.ravel(), blocks.ravel(), O * A).csr
    return by_logit if table.features is None else scipy.sparse.csr_array(by_logit @ table.matrix)
