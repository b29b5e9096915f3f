"""The verdict on each PyTorch loss of losses.py."""

from dataclasses import replace

import pytest

import fastpg as pg

pytest.importorskip("torch")
from checks import losses


@pytest.mark.parametrize("name", losses.RIGHT)
def test_right_losses_pass(name):
    function, options = losses.RIGHT[name]
    pg.audit(function, **options).assert_unbiased()


def test_the_nearest_target_is_found_beside_a_sampled_kl_term():
    report = pg.audit(losses.grpo("the spread has ddof 0"), losses.GRPO, batch_size=3)
    assert report.nearest == replace(losses.GRPO, ddof=0)


def test_k1_in_the_loss_is_named():
    assert "the KL term is k1" in pg.audit(losses.grpo("k1"), losses.GRPO).diagnosis


@pytest.mark.parametrize("bug", losses.PPO_BUGS)
def test_each_bug_in_ppo_is_found(bug):
    assert pg.audit(losses.ppo(bug), losses.PPO).verdict == "biased"


@pytest.mark.parametrize("bug", losses.GRPO_BUGS)
def test_each_bug_in_grpo_is_found(bug):
    assert pg.audit(losses.grpo(bug), losses.GRPO, **losses.GROUPS).verdict == "biased"
