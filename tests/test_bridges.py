"""PyTorch, JAX, process pools and Dask, for real."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import pytest
from distributed import Client, LocalCluster
from reference import CRITERIA, assert_close, random_case

import fastpg as pg


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("policy", ["tabular", "linear"])
def test_torch(criterion, policy):
    torch = pytest.importorskip("torch")
    case = random_case(criterion, policy, entropy=0.1)
    problem = case.problem()

    def objective(theta):
        return pg.torch.objective(problem, theta)

    for theta in (case.theta, np.stack([case.theta, -case.theta])):
        theta = torch.tensor(theta, requires_grad=True)
        assert torch.autograd.gradcheck(objective, theta)
        assert torch.autograd.gradgradcheck(objective, theta)
    single = torch.tensor(case.theta, dtype=torch.float32, requires_grad=True)
    value = objective(single)
    (gradient,) = torch.autograd.grad(value, single, create_graph=True)
    assert value.dtype == gradient.dtype == torch.float32
    assert_close(gradient.detach().numpy(), problem.value_and_grad(case.theta)[1], 1e-5)
    (second,) = torch.autograd.grad(gradient.square().sum(), single, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third"):
        second.sum().backward()


@pytest.mark.parametrize("policy", ["tabular", "linear"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("in_place", [True, False])
def test_jax(policy, dtype, in_place, monkeypatch):
    if not in_place:  # as on an accelerator, or with a release that lacks it
        monkeypatch.setattr(pg.jax, "buffer_callback", None)
    case = random_case("episodic", policy)
    problem, thetas = case.problem(), np.stack([case.theta, -case.theta]).astype(dtype)
    values, gradients = problem.value_and_grad(thetas)

    def objective(theta):
        return pg.jax.objective(problem, theta)

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", dtype == np.float64)
    try:
        for found, expected in [
            (objective(thetas), values),
            (jax.jit(jax.vmap(objective))(thetas), values),
            (jax.grad(objective)(thetas[0]), gradients[0]),
            (jax.jacfwd(objective)(thetas[0]), gradients[0]),
            (jax.jit(jax.vmap(jax.grad(objective)))(thetas), gradients),
            (jax.jit(jax.grad(lambda x: 2 * objective(x).sum()))(thetas), 2 * gradients),
        ]:
            assert found.dtype == dtype
            assert_close(np.asarray(found), expected, 10 * np.finfo(dtype).eps)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            jax.hessian(objective)(thetas[0])
    finally:
        jax.config.update("jax_enable_x64", before)


def test_a_bad_theta_is_named_under_jit():
    objective = jax.jit(lambda theta: pg.jax.objective(pg.examples.short_corridor(), theta))
    with pytest.raises(Exception, match=r"theta\[1\] is nan"):
        objective(np.array([0, np.nan])).block_until_ready()


@pytest.fixture(params=["processes", "dask"])
def executor(request):
    if request.param == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool
    else:
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
            yield client.get_executor()


def test_an_executor_gives_the_bits_of_a_local_run(executor):
    case = random_case("episodic", "linear")
    problem, thetas = case.problem(), np.outer(np.arange(18) / 9, case.theta)
    calls = [
        lambda w: pg.estimate(
            problem, case.theta, pg.estimators.RewardToGo("value"), episodes=3000, rng=0, workers=w
        ),
        lambda w: pg.optimize(
            problem,
            thetas,
            pg.optimizers.Reinforce(lambda t: 0.1 / (t + 1)),
            steps=50,
            rng=0,
            workers=w,
        ),
        lambda w: pg.optimize(
            problem, thetas, pg.optimizers.GradientAscent(0.1), steps=50, workers=w
        ),
    ]
    for call in calls:
        local, remote = vars(call(None)), vars(call(executor))
        assert all(np.array_equal(x, remote[name]) for name, x in local.items())
