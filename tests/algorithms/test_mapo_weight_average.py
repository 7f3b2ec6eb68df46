"""The running average of MAPO's weights, which evaluation and policy.pt use."""

from pathlib import Path

import pytest
import torch

import mapo
from helpers import load_checkpoint, resume, train

SETTINGS = {"env_id": "Arithmetic-v0", "search_steps": 0, "batch_size": 25, "learning_rate": 0.1}


def load_weights(network):
    state = load_checkpoint()["agent"]
    return torch.cat([x.flatten() for name, x in state.items() if name.startswith(f"{network}.")])


def test_first_update_replaces_the_average():
    train(mapo, total_updates=1, **SETTINGS)
    torch.testing.assert_close(load_weights("average"), load_weights("actor"))


@pytest.mark.parametrize(("step", "tau"), [(10, 0.5), (90, 0.1), (990, 0.01), (20_000, 0.002)])
def test_average_follows_the_actor_at_the_scheduled_rate(step, tau):
    train(mapo, total_updates=10, **SETTINGS)
    torch.save(load_checkpoint() | {"step": step}, "run/checkpoint.pt")
    previous = load_weights("average")
    resume(mapo, total_updates=step + 1)
    difference = load_weights("actor") - previous
    assert difference.abs().max() > 0.05
    expected = previous + tau * difference
    torch.testing.assert_close(load_weights("average"), expected, atol=1e-6, rtol=0)


def test_evaluation_and_policy_file_use_the_average():
    train(mapo, total_updates=10, eval_episodes=30, **SETTINGS)
    checkpoint = load_checkpoint()
    for name, weight in torch.load("run/policy.pt", weights_only=True)["weights"].items():
        assert torch.equal(weight, checkpoint["agent"][f"average.{name}"])

    def predict_after_negating(network):
        state = checkpoint["agent"]
        negated = {name: -x for name, x in state.items() if name.startswith(f"{network}.")}
        torch.save(checkpoint | {"agent": state | negated}, "run/checkpoint.pt")
        resume(mapo, eval_only=True)
        return Path("run/eval-predictions-dev.jsonl").read_text()

    expected = Path("run/predictions-dev.jsonl").read_text()
    assert predict_after_negating("actor") == expected
    assert predict_after_negating("average") != expected
