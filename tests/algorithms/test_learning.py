"""Learning on tasks with a known optimum, in both precisions and far from the origin."""

import pytest

import ddpg
import sac
from helpers import train

SMALL = {"hidden_sizes": (32, 32), "batch_size": 64, "learning_starts": 200}
MATCH = SMALL | {
    "env_id": "envs:Match-v0",
    "env_kwargs": {"offset": 1000},
    "total_timesteps": 900,
    "eval_episodes": 50,
    "policy_lr": 3e-3,
    "q_lr": 3e-3,
}
LEARNERS = pytest.mark.parametrize("learner", [sac, ddpg], ids=lambda module: module.ALGORITHM)


@LEARNERS
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_learns_with_observation_offset_1000(learner, precision):
    assert train(learner, precision=precision, **MATCH)["eval_return"] > -0.01


@pytest.mark.parametrize(
    ("learner", "changes"),
    [
        (sac, {"policy_frequency": 1}),
        (ddpg, {"batch_norm": True, "normalize_obs": "off", "policy_frequency": 1}),
    ],
    ids=["sac", "ddpg-batch-norm"],
)
def test_learns_compiled_in_bf16(learner, changes, capsys):
    result = train(learner, precision="bf16", compile=True, **MATCH | changes)
    assert "uncompiled" not in capsys.readouterr().out
    assert result["eval_return"] > -0.01


@LEARNERS
def test_control_raw_observations_in_bf16_are_not_learned(learner):
    assert train(learner, precision="bf16", normalize_obs="off", **MATCH)["eval_return"] < -0.08


@LEARNERS
def test_learns_reward_delayed_by_ten_steps(learner):
    line = {"env_id": "envs:Line-v0", "env_kwargs": {"reward_scale": 20}, "tau": 0.05}
    assert train(learner, **MATCH | line | {"total_timesteps": 1200})["eval_return"] > 18
