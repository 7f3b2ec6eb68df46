"""The exploration tasks are solvable, and a random policy does not solve them."""

import gymnasium as gym
import numpy as np
import pytest


def run_episode(name, policy, seed=0):
    """The return of `policy(unwrapped_env, obs)`."""
    env = gym.make(f"onefile_rl.tasks:{name}-v0")
    obs, _ = env.reset(seed=seed)
    env.action_space.seed(seed)
    episode_return = 0
    done = False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(policy(env.unwrapped, obs))
        episode_return += reward
        done = terminated or truncated
    return episode_return


def test_always_moving_right_solves_deep_sea():
    episode_return = run_episode("DeepSea", lambda env, _: env.right_action[env.row, env.column])
    assert episode_return == pytest.approx(0.99)


def test_torque_along_the_velocity_solves_swing_up():
    assert run_episode("SwingUp", lambda _, obs: np.sign(obs[2:])) > 0


@pytest.mark.parametrize("name", ["DeepSea", "SwingUp"])
@pytest.mark.parametrize("seed", range(3))
def test_random_policy_has_no_positive_return(name, seed):
    assert run_episode(name, lambda env, _: env.action_space.sample(), seed) <= 0


@pytest.mark.parametrize("game", ["DoorKey-8x8", "KeyCorridorS3R3", "MiniGrid-MultiRoom-N4-S5-v0"])
def test_minigrid_observation_is_the_one_hot_partial_view(game):
    env = gym.make("onefile_rl.tasks:MiniGrid-v0", game=game)
    obs, _ = env.reset(seed=0)
    assert obs in env.observation_space
    assert (obs.sum(-1) == 3).all()
    decoded = np.stack([part.argmax(-1) for part in np.split(obs, [11, 17], -1)], -1)
    assert np.array_equal(decoded, env.unwrapped.gen_obs()["image"])


def test_minigrid_keeps_the_reward_and_reports_success():
    env = gym.make("onefile_rl.tasks:MiniGrid-v0", game="Empty-5x5")
    env.reset(seed=0)
    actions = env.unwrapped.actions
    for action in (actions.forward, actions.forward, actions.right, actions.forward):
        assert not env.step(action)[-1]["is_success"]
    _, reward, terminated, _, info = env.step(actions.forward)
    assert reward == pytest.approx(1 - 0.9 * 5 / 100)
    assert terminated
    assert info["is_success"]
