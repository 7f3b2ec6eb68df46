"""The DAgger loop: whose actions are executed, whose are stored, and what is learned."""

import json
import math
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import tensor

import bc_dagger
import envs
from helpers import (
    ROOT,
    SCRIPTS,
    assert_rejected,
    assert_same_state,
    edit_constructor,
    load_checkpoint,
    read_scalars,
    resume,
    train,
)
from onefile_rl import load_policy

STORED_RUNS = ROOT / "tests" / "stored" / "format-1"
LEARNING_SETTINGS = {
    "hidden_sizes": (32, 32),
    "batch_size": 64,
    "gradient_steps": 200,
    "eval_episodes": 5,
}


class ScaledMatch(gym.Env):
    """One step. It shows [offset + k * scale, 9.81] for k in -2..2, and the best action is k / 4.

    The optimal return is 0. A policy that cannot see the observation averages -0.125 at best.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, offset=0.0, scale=1.0):
        self.offset = offset
        self.scale = scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.k = self.np_random.integers(-2, 3)
        return np.array([self.offset + self.k * self.scale, 9.81]), {}

    def step(self, action):
        return np.zeros(2), -(float(action[0] - self.k / 4) ** 2), True, False, {}


gym.register("ScaledMatch-v0", ScaledMatch, max_episode_steps=1)


@pytest.fixture
def demos():
    """Ten rows for a Counter, in two episodes of return 5."""
    rows = {"observations": np.zeros((10, 1)), "actions": np.full((10, 2), 0.25)}
    np.savez("demos.npz", rewards=np.ones(10), terminals=np.arange(10) % 5 == 4, **rows)
    return "demos.npz"


def get_training_actions():
    """The actions that the training env received."""
    return np.array(envs.CREATED[0].received)


def test_losses_match_a_hand_computation():
    outputs = tensor([[0.5, 3.0], [-3.0, 0.0]])
    labels = tensor([[0.0, 1.0], [1.0, -1.0]])
    loss = bc_dagger.compute_imitation_loss(outputs, labels, discrete=False)
    assert loss == (0.25 + 0 + 16 + 1) / 4
    logits = tensor([[0.25, 0.75], [0.5, 0.5]]).log()
    loss = bc_dagger.compute_imitation_loss(logits, tensor([0, 1]), discrete=True)
    assert loss.item() == pytest.approx(math.log(8) / 2)


# The loop


def test_the_learner_acts_and_the_expert_labels_each_state_once(demos):
    settings = {"rounds": 3, "transitions_per_round": 5, "gradient_steps": 4, "eval_freq": 1}
    result = train(bc_dagger, demos=demos, **settings)
    buffer = load_checkpoint()["buffer"]
    assert buffer["obs"][10:, 0].tolist() == [0, 1, 2, 0, 1] * 2
    assert buffer["action"][:, 0].tolist() == [0.25] * 10 + [0.5] * 10
    assert get_training_actions().shape == (10, 2)
    assert (get_training_actions() != 0.5).all()
    assert read_scalars("eval/expert_labels") == [(4, 10), (8, 15), (12, 20)]
    assert result["expert_labels"] == 20
    assert result["expert_return"] == 3


@pytest.mark.parametrize("beta", [0, 0.5])
def test_the_expert_acts_in_round_0_and_then_with_probability_beta_to_the_round(beta):
    train(bc_dagger, rounds=3, transitions_per_round=600, beta=beta)
    is_expert_action = get_training_actions()[:, 0].reshape(3, 600) == 0.5
    assert is_expert_action.mean(1).tolist() == pytest.approx([1, beta, beta**2], abs=0.06)
    assert (load_checkpoint()["buffer"]["action"] == 0.5).all()
    episode_seeds = envs.CREATED[0].seeds
    assert len(set(episode_seeds)) == len(episode_seeds) == 600


def test_every_round_trains_on_the_whole_buffer_with_a_falling_rate(demos, monkeypatch):
    labels = []
    rate_scales = []
    update_agent = bc_dagger.update_agent

    def record_update(args, agent, batch):
        labels.append(set(batch.action[:, 0].tolist()))
        rate_scales.append(agent.actor_optimizer.param_groups[0]["lr"] / args.learning_rate)
        return update_agent(args, agent, batch)

    monkeypatch.setattr(bc_dagger, "update_agent", record_update)
    settings = {"rounds": 2, "transitions_per_round": 5, "gradient_steps": 4, "batch_size": 64}
    train(bc_dagger, demos=demos, **settings)
    assert labels == [{0.25}] * 4 + [{0.25, 0.5}] * 4
    assert rate_scales == pytest.approx([1, 0.75, 0.5, 0.25] * 2)


def test_a_compiled_actor_learns_the_same_weights():
    train(bc_dagger, "eager", rounds=3)
    with torch.compiler.set_stance(force_backend="eager"):
        train(bc_dagger, "compiled", rounds=3, compile=True)
    assert_same_state("eager", "compiled")


def test_demonstrations_alone_are_cloned(demos):
    result = train(bc_dagger, demos=demos, expert=None, rounds=1, **LEARNING_SETTINGS)
    assert result["expert_labels"] == 10
    assert result["expert_return"] == 5
    np.testing.assert_allclose(envs.CREATED[-1].received[0], 0.25, atol=0.01)
    assert_rejected(bc_dagger, "--rounds above 1 needs --expert", demos=demos, expert=None)


def test_demonstrations_without_rewards_have_no_return():
    np.savez("bare.npz", observations=[0, 3, 1], actions=[2, 0, 1])
    env_kwargs = {"observations": "discrete", "actions": "discrete"}
    result = train(bc_dagger, demos="bare.npz", env_kwargs=env_kwargs, expert=None, rounds=1)
    assert result["expert_return"] is None


def test_an_expert_far_below_its_demonstrations_is_reported(demos, capsys):
    train(bc_dagger, "matching", demos=demos, rounds=1)
    assert "WARNING" not in capsys.readouterr().out
    train(bc_dagger, "lower", demos=demos, rounds=1, env_kwargs={"reward": 0.1})
    assert "the expert returns 0.3, but its demonstrations 5.0" in capsys.readouterr().out


# Settings


def test_defaults_depend_on_the_other_settings():
    assert bc_dagger.Args(demos="demos.npz").rounds == 1
    assert bc_dagger.Args(demos="demos.npz", expert="shipped").rounds == 10
    assert bc_dagger.Args(env_id="Hopper-v5").expert == "shipped"


def test_the_command_line_combines_flags_with_a_preset(demos, monkeypatch):
    flags = "--preset=cs285 --gradient_steps 2e0 --env-id envs:Counter-v0 --run-dir run --no-track"
    monkeypatch.setattr(sys, "argv", ["bc_dagger.py", *flags.split(), "--demos", demos])
    bc_dagger.main()
    expected = {"hidden_sizes": (64, 64), "batch_size": 100, "gradient_steps": 2, "rounds": 1}
    assert load_checkpoint()["settings"].items() >= (expected | {"expert": None}).items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert": None}, "pass --expert or --demos for Counter-v0"),
        ({"expert": "nowhere:act"}, "No module named 'nowhere'"),
        ({"expert": "envs:nothing"}, "has no attribute 'nothing'"),
        ({"expert": "envs:wrong_shape_expert"}, "must return one finite action for Box"),
        ({"expert": "swing-up"}, "is for Pendulum-v1"),
        ({"demos": "none.npz"}, "cannot use none.npz as demonstrations"),
        ({"beta": 1.5}, "--beta must be from 0 to 1"),
        ({"rounds": 0}, "--rounds must be above 0"),
        ({"demo_episodes": 1}, "--demo-episodes must be used with --demos"),
        ({"transitions_per_round": 10**12}, "GB .* lower --rounds or --transitions-per-round"),
    ],
)
def test_invalid_settings_are_rejected(changes, message):
    assert_rejected(bc_dagger, message, **changes)


def test_without_the_package_functions_work_and_files_say_what_to_install(demos, monkeypatch):
    for name in ("onefile_rl", "onefile_rl.datasets", "onefile_rl.experts"):
        monkeypatch.setitem(sys.modules, name, None)
    assert_rejected(bc_dagger, "--demos needs onefile-rl", demos=demos)
    assert_rejected(bc_dagger, "--expert shipped needs onefile-rl", expert="shipped")
    train(bc_dagger, "function")
    train(bc_dagger, "scripted", env_id="Pendulum-v1", expert=None, rounds=2)
    assert resume(bc_dagger, "scripted", rounds=3)["expert_labels"] == 3


# Experts


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (spaces.Discrete(3, start=5), 7, 2),
        (spaces.Discrete(3, start=5), np.array([5]), 0),
        (envs.ACTION_SPACES["asymmetric"], [9, -2.5], [1, 0.5]),
        (envs.ACTION_SPACES["pinned"], [0, -0.5], [0, -0.5]),
    ],
)
def test_expert_actions_are_converted_to_policy_units(space, action, expected):
    assert bc_dagger.convert_expert_action(action, space).tolist() == expected


@pytest.mark.parametrize("action", [4, 5.5, [5, 6], None, (np.array([5]), None)])
def test_an_invalid_discrete_expert_action_is_rejected(action):
    with pytest.raises(bc_dagger.RunError, match="must return one finite action for Discrete"):
        bc_dagger.convert_expert_action(action, spaces.Discrete(3, start=5))


def test_a_function_gets_the_observation_of_the_env_and_keeps_its_traceback():
    Path("dict_expert.py").write_text(
        "def act(obs):\n    return [obs['mode'] + 2, -obs['position'][1]]\n"
        "def fail(obs):\n    return obs['missing']\n"
    )
    env_kwargs = {"observations": "dict", "actions": "asymmetric"}
    train(bc_dagger, expert="dict_expert.py:act", rounds=1, env_kwargs=env_kwargs)
    assert load_checkpoint()["buffer"]["action"][0].tolist() == pytest.approx([-1, -0.8])
    with pytest.raises(KeyError, match="missing"):
        train(bc_dagger, "failed", expert="dict_expert:fail", env_kwargs=env_kwargs)


def test_a_stored_expert_cannot_import_from_the_run():
    train(bc_dagger, rounds=1)
    Path("run/payload.py").write_text("open('ran', 'w')")
    checkpoint = load_checkpoint()
    checkpoint["settings"]["expert"] = "run.payload:act"
    torch.save(checkpoint, "run/checkpoint.pt")
    with pytest.raises(bc_dagger.RunError, match="could import code from the run"):
        resume(bc_dagger, rounds=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "mapo"])
def test_any_run_is_an_expert_that_acts_as_it_was_evaluated(name):
    task = {"env_id": "envs:Line-v0", "env_kwargs": {"offset": 1000}}
    result = train(SCRIPTS[name], "shipped", **task)  # a run of this name is still a run
    for directory, expert in (("a", "shipped"), ("b", "shipped/policy.pt")):
        student = train(bc_dagger, directory, expert=expert, rounds=1, **task)
        assert student["expert_return"] == pytest.approx(result["eval_return"], abs=1e-4)


@pytest.mark.parametrize("name", [name for name in SCRIPTS if name != "mapo"])
def test_format_1_policies_earn_their_stored_return(name):
    expected = json.loads((STORED_RUNS / name / "result.json").read_text())["eval_return"]
    result = train(bc_dagger, env_id="Pendulum-v1", expert=STORED_RUNS / name, rounds=1)
    assert result["expert_return"] == pytest.approx(expected, rel=1e-3)


def test_run_policy_takes_one_observation_or_a_batch():
    contents = torch.load(STORED_RUNS / "bc_dagger" / "policy.pt", weights_only=True)
    obs = np.random.default_rng(0).normal(size=(4, 3))
    actions = bc_dagger.run_policy(contents, obs)
    assert actions.dtype == np.float32
    np.testing.assert_allclose(actions, load_policy(STORED_RUNS / "bc_dagger")(torch.tensor(obs)))
    np.testing.assert_allclose(bc_dagger.run_policy(contents, obs[1]), actions[1], atol=1e-6)


# Stopping and resuming

RESUME_SETTINGS = {
    "rounds": 3,
    "gradient_steps": 10,
    "transitions_per_round": 6,
    "beta": 0.5,
    "save_freq": 0,
}


@pytest.mark.parametrize("interrupted_step", [10, 14])
def test_a_signal_while_training_saves_and_the_resume_is_exact(interrupted_step, monkeypatch):
    train(bc_dagger, "unbroken", **RESUME_SETTINGS)
    update_agent = bc_dagger.update_agent
    update_count = 0

    def update_then_interrupt(*inputs):
        nonlocal update_count
        update_count += 1
        if update_count == interrupted_step:
            signal.raise_signal(signal.SIGINT)
        return update_agent(*inputs)

    monkeypatch.setattr(bc_dagger, "update_agent", update_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(bc_dagger, "resumed", **RESUME_SETTINGS)
    assert load_checkpoint("resumed")["step"] == interrupted_step
    resume(bc_dagger, "resumed")
    assert_same_state("unbroken", "resumed")


@pytest.mark.parametrize("is_signal", [True, False])
def test_stopping_while_collecting_discards_only_that_round(is_signal, monkeypatch):
    train(bc_dagger, "unbroken", **RESUME_SETTINGS)
    constant_expert = envs.constant_expert
    call_count = 0

    def fail_in_round_1(obs):
        nonlocal call_count
        call_count += 1
        if call_count == 13 and is_signal:  # after 1 trial, 3 evaluation steps and round 0
            signal.raise_signal(signal.SIGINT)
        elif call_count == 13:
            raise ConnectionError
        return constant_expert(obs)

    monkeypatch.setattr(envs, "constant_expert", fail_in_round_1)
    with pytest.raises(KeyboardInterrupt if is_signal else ConnectionError):
        train(bc_dagger, "resumed", **RESUME_SETTINGS)
    assert len(load_checkpoint("resumed")["buffer"]["obs"]) == 6
    resume(bc_dagger, "resumed")
    assert_same_state("unbroken", "resumed")


def test_a_torch_optimizer_with_a_scheduler_resumes_exactly(monkeypatch):
    update_agent = bc_dagger.update_agent

    def use_adamw(agent):
        del agent.actor_optimizer
        agent.actor_optimizer = torch.optim.AdamW(agent.actor.parameters(), lr=0.01)
        agent.scheduler = torch.optim.lr_scheduler.StepLR(agent.actor_optimizer, 10, gamma=0.5)

    def update_and_schedule(args, agent, batch):
        metrics = update_agent(args, agent, batch)
        agent.scheduler.step()
        return metrics

    edit_constructor(monkeypatch, bc_dagger.Agent, use_adamw)
    monkeypatch.setattr(bc_dagger, "update_agent", update_and_schedule)
    train(bc_dagger, "unbroken", **RESUME_SETTINGS)
    train(bc_dagger, "resumed", **RESUME_SETTINGS | {"rounds": 2})
    resume(bc_dagger, "resumed", rounds=3)
    assert_same_state("unbroken", "resumed")
    optimizer_state = load_checkpoint("resumed")["agent_attributes"]["actor_optimizer"]
    assert optimizer_state["param_groups"][0]["lr"] == 0.01 / 8


def test_a_resumed_run_does_not_need_its_demonstrations(demos):
    train(bc_dagger, demos=demos, rounds=2)
    Path(demos).unlink()
    assert resume(bc_dagger, rounds=3)["expert_labels"] == 12


def test_a_format_1_run_keeps_its_network_and_labels():
    result = resume(bc_dagger, STORED_RUNS / "bc_dagger", run_dir="run", rounds=31)
    assert result["expert_labels"] == result["step"] == 31
    assert isinstance(load_policy("run").layers[1], torch.nn.Tanh)


# Learning


@pytest.mark.parametrize(
    ("offset", "scale", "dtype", "precision"),
    [
        (0, 1, np.float32, "fp32"),
        (0, 1, np.float16, "fp32"),  # which stores the constant 9.81 as 9.8125
        (0, 1e-9, np.float64, "fp32"),
        (1.7e9, 0.1, np.float64, "fp32"),
        (1000, 0.1, np.float32, "bf16"),
    ],
)
def test_observations_are_cloned_at_any_offset_scale_and_dtype(offset, scale, dtype, precision):
    k = np.arange(50) % 5 - 2
    obs = np.column_stack([offset + k * scale, np.full(50, 9.81)])
    np.savez("demos.npz", observations=obs.astype(dtype), actions=k / 4)
    result = train(
        bc_dagger,
        env_id="ScaledMatch-v0",
        env_kwargs={"offset": offset, "scale": scale},
        demos="demos.npz",
        expert=None,
        rounds=1,
        precision=precision,
        **LEARNING_SETTINGS,
    )
    assert result["eval_return"] > -1e-3
    np.testing.assert_allclose(load_policy("run")(torch.tensor(obs))[:, 0], k / 4, atol=0.03)


def test_discrete_actions_are_learned_and_exported():
    task = {"env_id": "CartPole-v1", "transitions_per_round": 500}
    result = train(bc_dagger, expert="envs:cartpole_expert", rounds=3, **task | LEARNING_SETTINGS)
    assert result["eval_return"] == 500
    assert train(bc_dagger, "student", expert="run", rounds=1, **task)["expert_return"] == 500


def test_dagger_recovers_where_cloning_as_many_labels_drifts_away():
    task = {"env_id": "envs:Ridge-v0", "expert": "envs:ridge_expert"} | LEARNING_SETTINGS
    cloning = train(bc_dagger, "cloning", rounds=1, transitions_per_round=400, **task)
    dagger = train(bc_dagger, "dagger", rounds=4, transitions_per_round=100, **task)
    assert cloning["expert_labels"] == dagger["expert_labels"]
    assert cloning["eval_return"] < 70
    assert dagger["eval_return"] == dagger["expert_return"] == 100
