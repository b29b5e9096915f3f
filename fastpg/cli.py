"""The command line: `fastpg verify [MODEL]` and `fastpg optimize MODEL`."""

import argparse
import json
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import fastpg as pg
from fastpg.arguments import as_count, as_generator
from fastpg.model.criteria import Criterion, gamma_of, horizon_of
from fastpg.sampling.estimators import default_estimator

ONE_OF_EACH = ["short_corridor", "gridworld", "slippery_grid", "baxter_three_state"]
METHODS = ["gradient", "natural", "reinforce", "actor-critic"]


class Parser(argparse.ArgumentParser):
    """Reports an error in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastpg: error: {message}\n")


def _parser() -> Parser:
    parser = Parser(prog="fastpg", description="Exact policy gradients on finite MDPs.")
    parser.add_argument("--version", action="version", version=pg.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    verify = commands.add_parser("verify", help="check the policy gradient theorem (the default)")
    optimize = commands.add_parser("optimize", help="improve the policy, from the uniform one")
    models = f"a .pomdp or .mdp file, a Gymnasium id, or one of: {', '.join(pg.examples.__all__)}"
    verify.add_argument("model", nargs="?", help=f"{models}. Default: one of each criterion")
    optimize.add_argument("model", help=models)
    for command in (verify, optimize):
        command.add_argument("--gamma", type=float, help="the discount, in place of the model's")
        command.add_argument("--horizon", type=int, help="the horizon, or 0 for none")
        command.add_argument("--average", action="store_true", help="use average reward")
        command.add_argument(
            "--seed", type=int, default=0, help="for theta and sampling (default: 0)"
        )
        command.add_argument("--json", action="store_true", help="print JSON")
    optimize.add_argument("--method", choices=METHODS, default="natural", help="default: natural")
    optimize.add_argument("--steps", type=int, default=1000, help="default: 1000")
    optimize.add_argument(
        "--step-size", type=float, help="default: scaled to the model's advantages"
    )
    return parser


def _problem(name: str, options: argparse.Namespace) -> pg.Problem:
    example = name.lower().replace("-", "_")
    if example in pg.examples.__all__:
        problem: pg.Problem = getattr(pg.examples, example)()
    elif Path(name).exists() or Path(name).suffix.lower() in (".pomdp", ".mdp"):
        # A file's own discount may be one that it cannot be solved at, so do not try it first.
        known = options.gamma is not None or options.average or options.horizon
        problem = pg.load(name, criterion=_criterion(pg.Discounted(1), options) if known else None)
    elif re.fullmatch(r"[\w/.-]+-v\d+", name):
        problem = pg.from_gymnasium(name)
    else:
        raise pg.ModelError(
            f"{name!r} is not a file, a Gymnasium id such as FrozenLake-v1, or an example: "
            f"{', '.join(pg.examples.__all__)}."
        )
    criterion = _criterion(problem.criterion, options)
    return (
        problem
        if criterion == problem.criterion
        else pg.Problem(problem.mdp, criterion, problem.policy)
    )


def _criterion(own: Criterion, options: argparse.Namespace) -> Criterion:
    if options.gamma is None and options.horizon is None:
        return pg.AverageReward() if options.average else own
    if options.average:
        raise pg.ModelError("--average takes no --gamma and no --horizon.")
    gamma = gamma_of(own) if options.gamma is None else options.gamma
    horizon = horizon_of(own) if options.horizon is None else options.horizon
    return pg.FiniteHorizon(horizon, gamma) if horizon else pg.Discounted(gamma)


def _verify(options: argparse.Namespace) -> int:
    reports = []
    for name in [options.model] if options.model else ONE_OF_EACH:
        problem, rng = _problem(name, options), as_generator(options.seed)
        report = pg.verify(problem, 0.5 * rng.standard_normal(problem.theta_shape), rng=rng)
        checks = [asdict(check) for check in report.checks]
        reports.append(
            {
                "model": name,
                "verdict": report.verdict,
                "objective": report.objective,
                "checks": checks,
            }
        )
        if not options.json:
            print(f"== {name}, at a random theta\n{problem}\n{report}\n", flush=True)
    if options.json:
        _print_json(reports[0] if options.model else reports)
    return int(any(report["verdict"] != "pass" for report in reports))


def _optimize(options: argparse.Namespace) -> int:
    problem, steps = _problem(options.model, options), as_count("--steps", options.steps, 0)
    theta = np.zeros(problem.theta_shape)
    size = (
        _step_size(problem.evaluate(theta), options.method)
        if options.step_size is None
        else options.step_size
    )
    method = [
        pg.optimizers.GradientAscent(size),
        pg.optimizers.NaturalAscent(size),
        pg.optimizers.Reinforce(size, default_estimator(problem.criterion == pg.AverageReward())),
        pg.optimizers.OnlineActorCritic(size, 0.1),
    ][METHODS.index(options.method)]
    record = np.unique(np.linspace(0, steps, 11).astype(int))
    result = pg.optimize(problem, theta, method, steps=steps, record=record, rng=options.seed)
    try:
        best = pg.optimal(problem.mdp, problem.criterion).objective
    except pg.ModelError:
        best = math.inf
    if options.json:
        fields = {
            "model": options.model,
            "method": options.method,
            "step_size": size,
            "optimum": best,
        }
        _print_json(fields | {name: np.asarray(x).tolist() for name, x in vars(result).items()})
        return 0
    print(f"{problem}\n{options.method}, step size {size:.3g}\n\n{'step':>12}  J")
    for step, objective in zip(result.recorded_steps, result.objectives, strict=True):
        print(f"{step:>12,}  {objective:.10g}")
    print(f"{'optimum':>12}  {best:.10g}, over all policies that see the state and the time")
    return 0


def _step_size(exact: Any, method: str) -> float:
    """A size at which the first step moves theta by a little."""
    if method == "natural":
        scale = np.abs(pg.natural_gradient(exact)).max()
    elif method == "gradient":
        scale = np.abs(exact.gradient).max()
    else:  # the noise of a return
        scale = 5 * np.nanmax(np.abs(exact.q))
    return float(0.1 / scale) if scale > 1e-12 * abs(exact.objective) else 0.1


def _print_json(content: Any) -> None:
    # JSON has no infinity and no nan.
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)))


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if a check did not pass, and 2 after an error."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or (
        arguments[0].startswith("--") and arguments[0] not in ("--help", "--version")
    ):
        arguments.insert(0, "verify")
    options = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        return _verify(options) if options.command == "verify" else _optimize(options)
    except (pg.ModelError, ModuleNotFoundError, MemoryError, OSError) as error:
        print("fastpg: error:", *str(error).split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
