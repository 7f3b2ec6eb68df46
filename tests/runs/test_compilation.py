"""Compilation and bf16 change the speed and nothing else."""

import pytest
import torch
from torch import nn

import sac
from helpers import (
    assert_same_state,
    build_argv,
    edit_constructor,
    load_checkpoint,
    off_policy_scripts,
    read_scalars,
    resume,
    run_python,
    train,
    transition_budget_scripts,
)

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@transition_budget_scripts
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_update_agrees_and_resumes_across_modes(script, device, capsys):
    """One test with one graph, since generating code takes most of a minute."""
    changes = {"env_id": "envs:Line-v0", "device": device}
    if hasattr(script.Args, "policy_frequency"):
        changes["policy_frequency"] = 1
    train(script, "eager", **changes)
    capsys.readouterr()
    train(script, "whole", compile=True, **changes)
    eager_agent = load_checkpoint("eager")["agent"]
    torch.testing.assert_close(load_checkpoint("whole")["agent"], eager_agent, atol=1e-4, rtol=1e-3)

    train(script, "parts", compile=True, total_timesteps=17, **changes)
    resume(script, "parts", total_timesteps=30)
    assert resume(script, "eager", total_timesteps=40, compile=True)["step"] == 40
    output = capsys.readouterr().out
    assert ": fp32, compiled" in output
    assert "uncompiled" not in output
    assert_same_state("whole", "parts")
    assert resume(script, "whole", total_timesteps=40, compile=False)["step"] == 40


@off_policy_scripts
def test_every_update_gets_a_new_batch(script, update_calls):
    train(script, env_id="envs:Line-v0")
    assert len({batch.obs.numpy().tobytes() for _, batch, *_ in update_calls}) == 20


def test_without_a_compiler_training_continues_uncompiled(tmp_path):
    argv = build_argv(sac, run_dir="run", compile=True)
    environment = {"CXX": "no-such-g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    process = run_python(sac.__file__, *argv, **environment)
    (notice,) = [line for line in (process.stdout + process.stderr).splitlines() if "C++" in line]
    assert notice.startswith("Training uncompiled")
    train(sac, "eager")
    assert_same_state("run", "eager")


@pytest.mark.parametrize(
    ("capabilities", "precision"),
    [({"avx512_bf16": True}, "bf16"), ({"bf16": True}, "bf16"), ({"avx512_bf16": False}, "fp32")],
)
def test_auto_selects_bf16_only_where_native(script, monkeypatch, capsys, capabilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    train(script, "auto", precision="auto")
    assert f"on cpu: {precision}, uncompiled, 1 thread" in capsys.readouterr().out
    train(script, "explicit", precision=precision)
    assert_same_state("auto", "explicit")


def test_auto_selects_fp32_for_a_critic_that_would_output_bf16(monkeypatch, capsys):
    def use_linear_heads(agent):
        for network in [*agent.critic, *agent.critic_target]:
            network[-1] = nn.Linear(8, 1)

    edit_constructor(monkeypatch, sac.Agent, use_linear_heads)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    train(sac, precision="auto", learning_starts=30)
    assert "on cpu: fp32" in capsys.readouterr().out


@off_policy_scripts
def test_bf16_losses_are_close_to_fp32(script):
    losses = {}
    for precision in ("fp32", "bf16"):
        train(script, precision, precision=precision, env_id="Pendulum-v1", batch_size=64)
        tag = "losses/qf1_loss" if script.ALGORITHM == "ddpg" else "losses/qf_loss"
        losses[precision] = read_scalars(tag, precision)[-1][1]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.05)
    assert losses["bf16"] != losses["fp32"]
