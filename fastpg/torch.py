"""The exact objective as a differentiable PyTorch function."""

from typing import Any

import numpy as np

from fastpg.errors import ModelError, needs
from fastpg.exact.hessian import hessian
from fastpg.exact.problem import Problem, as_problem

with needs("torch"):
    import torch

__all__ = ["objective"]


def objective(problem: Problem, theta: "torch.Tensor") -> "torch.Tensor":
    """J(theta), with exact first and second derivatives, in theta's dtype and on its device.

    Leading axes are a batch. The work is done in float64 on the CPU.
    """
    if not (isinstance(theta, torch.Tensor) and theta.is_floating_point()):
        raise ModelError(
            f"theta must be a floating-point tensor, not {getattr(theta, 'dtype', type(theta))}."
        )
    return _Objective.apply(theta, as_problem(problem))


def _array(tensor: Any) -> Any:
    return (tensor if tensor.dtype is torch.float64 else tensor.cpu().double()).numpy(force=True)


def _like(theta: Any, array: Any) -> Any:
    tensor = torch.from_numpy(np.asarray(array))
    return tensor if theta.dtype is torch.float64 and theta.is_cpu else tensor.to(theta)


class _Objective(torch.autograd.Function):  # type: ignore[misc]
    """J, which keeps its gradient for the backward pass."""

    @staticmethod
    def forward(ctx: Any, theta: Any, problem: Problem) -> Any:
        if not ctx.needs_input_grad[0]:
            return _like(theta, problem.objective(_array(theta)))
        value, gradient = problem.value_and_grad(_array(theta))
        ctx.save_for_backward(theta)
        ctx.problem, ctx.gradient = problem, _like(theta, gradient)
        return _like(theta, value)

    @staticmethod
    def backward(ctx: Any, weight: Any) -> Any:
        gradient = ctx.gradient
        if torch.is_grad_enabled():  # a second derivative may follow
            gradient = _Gradient.apply(*ctx.saved_tensors, gradient, ctx.problem)
        if weight.ndim:
            weight = weight.reshape(weight.shape + (1,) * (gradient.ndim - weight.ndim))
        return weight * gradient, None


class _Gradient(torch.autograd.Function):  # type: ignore[misc]
    """Ties a gradient that is already known to its theta."""

    @staticmethod
    def forward(ctx: Any, theta: Any, gradient: Any, problem: Problem) -> Any:
        ctx.save_for_backward(theta)
        ctx.problem = problem
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, direction: Any) -> Any:
        return _HessianProduct.apply(*ctx.saved_tensors, direction, ctx.problem), None, None


class _HessianProduct(torch.autograd.Function):  # type: ignore[misc]
    """The gradient's own backward pass."""

    @staticmethod
    def forward(_ctx: Any, theta: Any, direction: Any, problem: Problem) -> Any:
        thetas, directions = (
            _array(x).reshape(-1, *problem.theta_shape) for x in (theta, direction)
        )
        products = [
            hessian(problem.evaluate(x)) @ u.ravel()
            for x, u in zip(thetas, directions, strict=True)
        ]
        return _like(theta, np.reshape(products, theta.shape))

    @staticmethod
    def backward(_ctx: Any, _weight: Any) -> Any:
        raise NotImplementedError(
            "fastpg.torch.objective has two derivatives, and no third. "
            "For a Hessian product, use torch.autograd.functional.vhp in place of hvp."
        )
