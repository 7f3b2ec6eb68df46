"""The tool that compares a run's gradients in bf16 and in fp32."""

from pathlib import Path

import pytest
import torch

from helpers import SCRIPTS, parametrize_scripts, read_directory, train
from onefile_rl import rounding


def test_relative_error_by_hand():
    exact = torch.tensor([[13.0, 4.0], [7.0, -4.0]])  # each lies 5 from the mean
    error = torch.tensor([[0.8, 0.6], [-0.8, 0.6]])  # each of length 1, with a mean of length 0.6
    assert rounding.compute_relative_error(exact, exact + error) == pytest.approx((0.2, 0.12))


def test_gradients_are_recorded_at_each_optimizer_step_and_change_nothing():
    def update(args, agent, inputs):
        for name in ("critic", "actor"):
            (getattr(agent, name)(inputs) * torch.rand(())).sum().backward()
            getattr(agent, f"{name}_optimizer").step()

    agent = torch.nn.Module()
    for name in ("critic", "actor"):
        agent.add_module(name, network := torch.nn.Linear(1, 1))
        setattr(agent, f"{name}_optimizer", torch.optim.SGD(network.parameters(), lr=1))
    original_weight = agent.critic.weight.item()
    gradients = rounding.compute_gradients(update, None, agent, (torch.tensor([3.0]),), bf16=False)
    for name in ("critic", "actor"):  # the generator yields the same factors again
        torch.testing.assert_close(gradients[name], torch.tensor([3.0, 1.0]) * torch.rand(()))
    assert agent.critic.weight.item() == original_weight


@parametrize_scripts("sac", "ddpg")
def test_run_has_some_rounding_error_and_is_left_unchanged(script):
    train(script)
    original_files = read_directory("run")
    step, errors = rounding.measure_run(Path("run"), batch_count=4)
    assert step == 30
    assert list(errors) == ["critic", "actor"]
    assert all(0 < error.bias <= error.total < 1 for error in errors.values())
    assert read_directory("run") == original_files


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [("diayn", {}, "a run of diayn.py"), ("sac", {"save_full_state": False}, "without its replay")],
)
def test_unsuitable_run_is_rejected(name, changes, message):
    train(SCRIPTS[name], **changes)
    with pytest.raises(ValueError, match=message):
        rounding.measure_run(Path("run"), batch_count=4)
