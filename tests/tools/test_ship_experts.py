"""The tool that turns a sweep's SAC runs into the shipped experts."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sac
from helpers import ROOT, read_directory, train
from onefile_rl import load_policy, ship_experts
from onefile_rl.experts import Policy, read_policy_file

EXPERTS_DIRECTORY = ROOT / "benchmarks" / "experts"


@pytest.mark.parametrize("body", ["Ant", "Humanoid"])
def test_converted_policy_acts_on_v5_as_the_original_does_on_v4(body):
    def compute_actions(policy, env_id):
        actions = []
        with gym.make(env_id) as env:
            obs, _ = env.reset(seed=0)
            for _ in range(12):
                actions.append(policy.act(obs))
                obs, *_ = env.step(np.full(env.action_space.shape, 0.1))
        return actions

    train(sac, "run", env_id=f"{body}-v4", env_kwargs={"max_episode_steps": 15})
    converted = Policy(ship_experts.convert_to_v5(read_policy_file("run"), f"{body}-v5"))
    expected = compute_actions(load_policy("run"), f"{body}-v4")
    np.testing.assert_allclose(compute_actions(converted, f"{body}-v5"), expected, atol=1e-5)


def test_v5_is_listed_only_if_the_policy_keeps_its_return_there():
    run = Path("run")
    train(sac, run, env_id="Hopper-v4")
    record = {"command": "C", "commit": "abc", "precision": "fp32", "finished": True}
    Path("run.json").write_text(json.dumps(record))
    output_directory = shutil.copytree(EXPERTS_DIRECTORY, Path("experts"))
    original_index = json.loads((output_directory / "returns.json").read_text())
    for ratio, is_listed in [(0.5, True), (2, False)]:
        ship_experts.main(ship_experts.Args((run,), output_directory, 1, ratio))
        index = json.loads((output_directory / "returns.json").read_text())
        assert ("Hopper-v5" in index) == is_listed
    assert index["HalfCheetah-v4"] == original_index["HalfCheetah-v4"]
    assert index["Hopper-v4"]["command"] == "C"

    policy = load_policy(output_directory / index["Hopper-v4"]["file"])
    with gym.wrappers.RecordEpisodeStatistics(gym.make("Hopper-v4")) as env:
        obs, info = env.reset(seed=0)
        while "episode" not in info:
            obs, _, _, _, info = env.step(policy.act(obs))
    assert index["Hopper-v4"]["return"] == round(info["episode"]["r"])

    shutil.copytree(run, "no-sweep")
    original_files = read_directory(output_directory)
    with pytest.raises(ValueError, match="no-sweep is not a sweep's finished SAC run"):
        ship_experts.main(ship_experts.Args((run, Path("no-sweep")), output_directory))
    assert read_directory(output_directory) == original_files
