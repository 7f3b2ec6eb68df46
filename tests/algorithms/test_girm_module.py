"""The GIRM class, used as another trainer would use it."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import girm

OBS_SHAPES = st.sampled_from([(3,), (10, 10, 4), (4, 84, 84), (39, 42, 3)])


def build_rollouts(obs, actions, next_obs):
    return {"observations": obs, "actions": actions, "next_observations": next_obs}


def build_random_walk(offset=0.0, scale=1.0):
    """Rollouts of two features, in which action 1 adds 0.5 to both and action 0 subtracts it."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (64, 4, 2))
    actions = rng.integers(2, size=(64, 4, 1))
    return build_rollouts(scale * obs + offset, actions, scale * (obs + actions - 0.5) + offset)


def test_prior_kl_value():
    mean = torch.tensor([[2.0, 0]])
    log_var = torch.tensor([[0, math.log(4)]])
    assert girm.compute_prior_kl(mean, log_var).item() == pytest.approx((3.5 - math.log(2)) / 2)


def test_adversarial_loss_is_stationary_at_the_root_of_the_density_ratio():
    # The agent visits this transition four times as often as the expert, so 1 / (1 + error) = 1/2.
    error = torch.ones(1, requires_grad=True)
    demo_error = torch.cat([error, torch.zeros(3)])
    loss = girm.compute_adversarial_loss(demo_error, agent_error=error.expand(4))
    loss.backward()
    assert loss.item() == 1 / 4 + 1 / 2
    assert error.grad.item() == 0


@given(st.integers(1, 3), st.integers(1, 3), OBS_SHAPES, st.booleans())
def test_transitions_are_scored_independently(step_count, env_count, obs_shape, discrete):
    rng = np.random.default_rng(0)
    obs, next_obs = rng.integers(256, size=(2, step_count, env_count, *obs_shape), dtype=np.uint8)
    actions = rng.integers(2, size=(step_count, env_count, 1 if discrete else 2))
    rollouts = build_rollouts(obs, actions, next_obs)
    module = girm.GIRM(obs_shape, (2,), "dis" if discrete else "cont", batch_size=4, kappa=0.5)
    module.update(rollouts)
    bonus = module.compute_irs(rollouts, 0)
    assert bonus.shape == (step_count, env_count, 1)
    assert len(np.unique(bonus)) == step_count * env_count
    last_transition = {name: x[-1:, -1:] for name, x in rollouts.items()}
    expected = bonus[-1, -1, 0] * 0.5**2
    assert module.compute_irs(last_transition, 2).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("update_count", [0, 1])
def test_scoring_changes_no_state(update_count):
    module = girm.GIRM((2,), (2,), "dis")
    for _ in range(update_count):
        module.update(build_random_walk())
    expected = copy.deepcopy((module.state_dict(), torch.get_rng_state()))
    module.compute_irs(build_random_walk(), 0)
    torch.testing.assert_close((module.state_dict(), torch.get_rng_state()), expected)


@pytest.mark.parametrize("transform", [{"offset": 1000}, {"scale": 1e-9}, {"scale": 1e6}])
def test_first_bonus_is_independent_of_the_observations_units(transform):
    module = girm.GIRM((2,), (2,), "dis")
    expected = module.compute_irs(build_random_walk(), 0)
    actual = module.compute_irs(build_random_walk(**transform), 0)
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("discrete", [False, True])
def test_error_is_low_only_on_transitions_like_the_training_data(discrete):
    seen = build_random_walk()
    module = girm.GIRM((2,), (1 + discrete,), "dis" if discrete else "cont", lr=1e-2, lambd=1)
    for _ in range(150):
        module.update(seen)
    seen_bonus = module.compute_irs(seen, 0).mean()
    assert module.compute_irs(seen | {"actions": 1 - seen["actions"]}, 0).mean() > 10 * seen_bonus
    assert module.compute_irs(build_random_walk(offset=5), 0).mean() > 10 * seen_bonus


@pytest.mark.parametrize("adversarial", [False, True])
def test_only_adversarial_training_penalises_standing_still(adversarial):
    obs = np.random.default_rng(0).uniform(-1, 1, (128, 1, 2))
    demos = build_rollouts(obs, np.full((128, 1, 1), 0.5), obs + 0.05)
    stationary = build_rollouts(obs, np.zeros((128, 1, 1)), obs)
    module = girm.GIRM((2,), (1,), "cont", beta=1, lr=5e-3)
    module.update(demos)
    for _ in range(150):
        module.fit(demos, 1, 1, 0.01, negatives=stationary if adversarial else None)
    assert module.compute_irs(demos, 0).mean() < 0.1
    assert (module.compute_irs(stationary, 0).mean() > 1) == adversarial


@pytest.mark.parametrize("action_shape", [(), (1,), (2,)])
def test_wrong_discrete_action_shape_is_rejected(action_shape):
    rollouts = build_random_walk()
    rollouts["actions"][0] = 2
    with pytest.raises(ValueError, match=r"action_shape must be \(n,\) for Discrete\(n\)"):
        girm.GIRM((2,), action_shape, "dis").compute_irs(rollouts, 0)


def test_observations_that_float32_cannot_resolve_are_rejected():
    with pytest.raises(ValueError, match=r"observation 0 is 1\.7e\+09"):
        girm.GIRM((2,), (2,), "dis").compute_irs(build_random_walk(offset=1.7e9), 0)
