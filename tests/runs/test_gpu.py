"""Every script on a GPU. test_compilation.py has the compiled update there."""

import pytest
import torch

from helpers import assert_same_state, load_actor_weights, parametrize_scripts, resume, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@parametrize_scripts("sac", "ddpg")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_update_learns_on_a_gpu(script, precision, capsys):
    task = {"env_id": "envs:Match-v0", "total_timesteps": 1500, "eval_episodes": 50}
    sizes = {"hidden_sizes": (32, 32), "batch_size": 64, "learning_starts": 200}
    rates = {"policy_lr": 3e-3, "q_lr": 3e-3}
    result = train(script, device="cuda", compile=True, precision=precision, **task | sizes | rates)
    assert "uncompiled" not in capsys.readouterr().out
    assert result["eval_return"] > -0.02  # ignoring the observation gives -0.125


def test_a_run_resumed_on_a_gpu_equals_an_unbroken_one(script):
    train(script, "whole", device="cuda")
    train(script, "parts", device="cuda", total_timesteps=16)
    resume(script, "parts", total_timesteps=30)
    assert_same_state("whole", "parts")


def test_a_run_moves_between_devices(script):
    train(script, device="cuda", total_timesteps=16)
    for device, step in (("cpu", 24), ("cuda", 32)):
        before = load_actor_weights()
        assert resume(script, device=device, total_timesteps=step)["step"] == step
        assert not torch.equal(before, load_actor_weights())
    on_cpu, on_gpu = (resume(script, eval_only=True, device=x) for x in ("cpu", "cuda"))
    assert on_gpu["eval_return"] == pytest.approx(on_cpu["eval_return"], abs=1e-3)
