"""How long episodes run, how many go in step, and whether the job could ever finish."""

from dataclasses import dataclass

import numpy as np

from fastpg.arguments import as_count
from fastpg.errors import EndlessError, ModelError, UnderflowError
from fastpg.moments.rule import Rule, steps_until_negligible
from fastpg.moments.setting import OnModel
from fastpg.resources import memory_limit

MOST_STEPS = 1e13  # hours, at the sampler's best rate
LONGEST_MEAN = 3e7  # a whole episode is held in memory, and the longest is many times the mean
# The size of a cohort, from timing the sampler. A ragged one thins out as its episodes end.
FEWEST_IN_STEP, FEWEST_RAGGED, MOST_IN_STEP = 48, 128, 512
COHORT_STEPS, MOST_COHORT_STEPS = 4096, 2**21  # within the first cache, and within the last
NO_LIMIT = steps_until_negligible(1)


@dataclass(frozen=True)
class EpisodePlan:
    """How many episodes to run, and for how long."""

    episodes: int  # or runs, under average reward
    limit: int  # the most steps in one
    scored: int  # of which the first so many have scores
    length: float  # the mean, or a bound on it
    ragged: bool

    @property
    def cohort(self) -> int:
        """Enough episodes in step to hide memory's latency, and few enough to stay in cache."""
        fewest = FEWEST_RAGGED if self.ragged else FEWEST_IN_STEP
        wanted = min(max(COHORT_STEPS / self.length, fewest), MOST_IN_STEP)
        return int(max(1, min(wanted, MOST_COHORT_STEPS / self.length, self.episodes)))

    @property
    def most(self) -> int:
        """The steps that one cohort may hold."""
        return min(memory_limit() // 128, 2**30)

    @property
    def steps(self) -> float:
        return self.episodes * self.length


def mean_length(setting: OnModel, limit: int) -> float:
    """The expected steps in an episode that is cut at `limit`, to within a factor of two."""
    if not setting.model.ends:
        return limit
    if setting.compiled.horizon and setting.gamma == 1:
        return max(float(setting.evaluation.occupancy.sum()), 1.0)
    discount = 1.0 if setting.compiled.horizon else min(1 - 1 / limit, 1.0)
    try:
        visits = setting.ladder.solved(lambda timeline: timeline.forward(setting.start, discount))
    except UnderflowError:
        return np.inf
    return max(float(visits.sum()), 1.0)


def episode_limit(setting: OnModel, rule: Rule | None) -> int:
    """An episode may be cut once γ^t is negligible, if that is all that its later steps weigh."""
    if rule is None:
        cut = setting.never_ends
    else:
        cut = rule.score_discount == setting.gamma and not rule.total
    limit = steps_until_negligible(setting.gamma) if cut else NO_LIMIT
    return min(limit, setting.compiled.horizon or NO_LIMIT)


def plan_episodes(
    setting: OnModel, rule: Rule | None, episodes: object, steps: object
) -> EpisodePlan:
    """Plan an estimate, or with no rule a sample."""
    right, wrong = ("steps", episodes) if setting.average else ("episodes", steps)
    if wrong is not None or (episodes is None and steps is None):
        raise ModelError(
            f"{setting.problem.criterion} is sampled by count of {right}: pass {right}=."
        )
    if setting.average:
        plan = _runs(as_count("steps", steps), rule)
    else:
        count, limit = as_count("episodes", episodes), episode_limit(setting, rule)
        length: float = limit
        if limit > 1e4:
            length = mean_length(setting, limit)
        if rule is None and length > 1e4 and setting.gamma < 1:  # rather cut than refuse
            limit = min(limit, steps_until_negligible(setting.gamma))
        ragged = setting.model.ragged
        plan = EpisodePlan(
            count, limit, limit, min(length, limit if limit < NO_LIMIT else np.inf), ragged
        )
    if plan.length > LONGEST_MEAN:
        raise EndlessError(
            f"Episodes are expected to last {plan.length:.2g} steps, so sampling could never "
            f"finish (the limit is {LONGEST_MEAN:.0e}). Use the exact gradient, a FiniteHorizon, "
            "a smaller gamma, or a theta that ends episodes sooner."
        )
    if plan.steps > MOST_STEPS:
        raise ModelError(
            f"This would take about {plan.steps:.2g} steps, and could never finish "
            f"(the limit is {MOST_STEPS:.0e}). Ask for fewer {right}."
        )
    return plan


def _runs(steps: int, rule: Rule | None) -> EpisodePlan:
    """Equal runs that share the steps. Each goes on unscored while its weights need rewards."""
    tail = 0 if rule is None else rule.lookahead
    longest = max(1, min(steps // 128, max(256, 8 * tail)) if rule else min(steps // 32, 10**6))
    candidates = np.arange(longest, max(longest // 2, longest - 10**5), -1)
    length = int(candidates[np.argmin(-steps % candidates)])
    return EpisodePlan(-(-steps // length), length + tail, length, length + tail, False)
