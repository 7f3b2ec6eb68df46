"""The n-step returns of SAC and DDPG, against hand-computed values."""

import pytest
import torch

from helpers import assert_same_state, load_buffer, parametrize_scripts, resume, train

pytestmark = parametrize_scripts("sac", "ddpg")
# Counter's episode of 4 steps with gamma 0.5: obs, reward, next_obs, step_count.
EPISODE = [[0, 1.75, 3, 3], [1, 1.75, 4, 3], [2, 1.5, 4, 2], [3, 1, 4, 1]]


def load_rows():
    names = ("obs", "reward", "next_obs", "step_count")
    return torch.column_stack([load_buffer()[name] for name in names]).tolist()


@pytest.mark.parametrize(
    ("end", "targets"),
    [("terminated", [2.75, 1.75, 1.5, 1]), ("truncated", [2.75, 2.75, 3.5, 5])],
)
def test_returns_stop_at_episode_end_and_bootstrap_at_time_limit(script, end, targets):
    train(script, n_step=3, gamma=0.5, total_timesteps=8, env_kwargs={"length": 4, "end": end})
    assert load_rows() == EPISODE * 2
    buffer = load_buffer()
    discount = 0.5 ** buffer["step_count"]
    target = script.compute_td_target(buffer["reward"], buffer["terminated"], 8.0, discount)
    assert target.tolist() == targets * 2


def test_episode_shorter_than_n_step(script):
    train(script, n_step=5, gamma=0.5, total_timesteps=2, env_kwargs={"length": 2})
    assert load_rows() == [[0, 1.5, 2, 2], [1, 1, 2, 1]]


def test_several_envs_in_a_wrapped_buffer(script):
    changes = {"num_envs": 3, "buffer_size": 12, "env_kwargs": {"length": 4}}
    train(script, n_step=3, gamma=0.5, total_timesteps=36, **changes)
    assert sorted(load_rows()) == sorted(EPISODE * 3)


def test_rewards_are_discounted_in_order_with_the_first_action(script):
    train(script, n_step=3, gamma=0.5, total_timesteps=10, env_id="envs:Line-v0")
    buffer = load_buffer()
    final_x = buffer["next_obs"][-1, 0]  # Line's only reward, paid at its last step
    assert (buffer["reward"] / final_x).tolist() == [0] * 7 + [0.25, 0.5, 1]
    torch.testing.assert_close(buffer["obs"][:, 0].diff(), 0.1 * buffer["action"][:-1, 0])


def test_resume_with_pending_transitions_is_exact(script):
    changes = {"n_step": 3, "num_envs": 2, "env_id": "envs:Line-v0", "buffer_size": 16}
    train(script, "whole", total_timesteps=60, **changes)
    train(script, "parts", total_timesteps=34, **changes)
    resume(script, "parts", total_timesteps=60)
    assert_same_state("whole", "parts")
