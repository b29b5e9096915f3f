"""The exact objective as a differentiable JAX function."""

from functools import partial
from typing import Any

import numpy as np

from fastpg.arguments import as_numbers
from fastpg.errors import ModelError, needs
from fastpg.exact.problem import Problem, as_problem

with needs("jax"):
    import jax
    import jax.numpy as jnp

try:  # it saves 0.1 ms a call, but is experimental and not in every release
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None

__all__ = ["objective"]


def objective(problem: Problem, theta: Any) -> Any:
    """J(theta) in theta's dtype, for `grad`, `jit` and `vmap`. A second derivative is refused.

    Leading axes are a batch. The work is done in float64 on the CPU.
    """
    shape = as_problem(problem).theta_shape
    if not isinstance(theta, jax.Array):
        theta = jnp.asarray(as_numbers("theta", theta))
    if not jnp.issubdtype(theta.dtype, jnp.floating) or theta.shape[-len(shape) :] != shape:
        raise ModelError(
            f"theta is {theta.dtype} of shape {theta.shape}, but must be floating-point of "
            f"shape {shape}."
        )
    return _objective(problem, theta)


def _on_host(problem: Problem, theta: Any, with_gradient: bool) -> Any:
    def compute(x: Any) -> Any:
        exact = np.asarray(x, np.float64)
        results = problem.value_and_grad(exact) if with_gradient else [problem.objective(exact)]
        return tuple(np.asarray(result, x.dtype) for result in results)

    if not isinstance(theta, jax.core.Tracer):
        return jax.device_put(compute(theta))
    shapes = [theta.shape[: -len(problem.theta_shape)], theta.shape][: 1 + with_gradient]
    types = tuple(jax.ShapeDtypeStruct(shape, theta.dtype) for shape in shapes)
    if buffer_callback is None or jax.default_backend() != "cpu":
        return jax.pure_callback(compute, types, theta, vmap_method="expand_dims")

    def fill(_context: Any, buffers: Any, x: Any) -> None:
        for buffer, result in zip(buffers, compute(np.asarray(x)), strict=True):
            np.asarray(buffer)[...] = result

    return buffer_callback(fill, types, vmap_method="expand_dims")(theta)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _objective(problem: Problem, theta: Any) -> Any:
    return _on_host(problem, theta, False)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value_and_grad(problem: Problem, theta: Any) -> Any:
    return _on_host(problem, theta, True)


@partial(jax.jit, static_argnums=2)  # one dispatch, when `grad` runs outside `jit`
def _inner(gradient: Any, tangent: Any, batch_axes: int) -> Any:
    return jnp.sum(gradient * tangent, range(batch_axes, gradient.ndim))


def _first_derivative(problem: Problem, primals: Any, tangents: Any) -> Any:
    value, gradient = _value_and_grad(problem, *primals)
    return value, _inner(gradient, tangents[0], value.ndim)


def _second_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "fastpg.jax.objective has no second derivative. Use "
        "fastpg.hessian(problem.evaluate(theta))."
    )


_objective.defjvp(_first_derivative)
_value_and_grad.defjvp(_second_derivative)
