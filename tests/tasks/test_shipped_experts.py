"""The shipped experts earn their listed returns, and are found by name."""

import json

import gymnasium as gym
import pytest

from helpers import ROOT
from onefile_rl.experts import InputError, load_expert, record_demonstrations

EXPERTS_DIRECTORY = ROOT / "benchmarks" / "experts"
INDEX = json.loads((EXPERTS_DIRECTORY / "returns.json").read_text())


@pytest.mark.parametrize("env_id", INDEX)
def test_an_expert_earns_its_listed_return(env_id):
    """In one of three episodes, since another processor's rounding may cause a fall."""
    with gym.make(env_id) as env:
        expert = load_expert("shipped", env)
        returns = (record_demonstrations(expert, env, [seed]).returns[0] for seed in range(3))
        assert any(value > 0.85 * INDEX[env_id]["return"] for value in returns)


def test_every_file_is_listed_and_they_are_small():
    paths = list(EXPERTS_DIRECTORY.glob("*.pt"))
    assert {path.name for path in paths} == {entry["file"] for entry in INDEX.values()}
    assert sum(path.stat().st_size for path in paths) < 3.2e6


def test_a_task_with_no_expert_is_told_which_have_one():
    with pytest.raises(InputError, match=r"for CartPole-v1; the shipped .*HalfCheetah-v5"):
        load_expert("shipped", gym.make("CartPole-v1"))
