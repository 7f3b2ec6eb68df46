"""girm.py's objectives, and whole runs that explore or imitate."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import envs
import girm
from helpers import (
    ROOT,
    assert_rejected,
    assert_same_state,
    build_args,
    build_argv,
    load_actor_weights,
    load_checkpoint,
    read_scalars,
    resume,
    train,
)
from onefile_rl import load_policy

STORED_RUN = ROOT / "tests" / "stored" / "format-1" / "girm"
FAST_PPO = {
    "num_envs": 8,
    "num_steps": 20,
    "update_epochs": 4,
    "hidden_sizes": (32, 32),
    "learning_rate": 3e-3,
    "batch_size": 64,
}
NO_CLONING = {"clone_steps": 0, "clone_coef": 0}
SHORT_PRETRAINING = {"vae_steps": 5, "clone_steps": 5}


def test_late_reward_reaches_earlier_actions_of_its_episode_only():
    td_error = torch.tensor([[0.0, 0], [0, 0], [1, 1]])
    done = torch.tensor([[0.0, 0], [0, 1], [0, 0]])
    assert girm.compute_gae(td_error, done, 0.5).T.tolist() == [[0.25, 0.5, 1], [0, 0, 1]]


def test_running_returns_restart_with_each_episode():
    reward = torch.tensor([[1.0, 0.0]] * 4)
    done = torch.zeros(4, 2)
    done[2] = 1
    returns = girm.compute_running_returns(reward, done, torch.zeros(2), 0.5)
    assert returns.T.tolist() == [[1, 1.5, 1.75, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_loss", "expected_gradient"),
    [(1.5, 2, -2.4, 0), (0.5, 2, -1, -2), (1.5, -2, 3, 2), (0.5, -2, 1.6, 0)],
)
def test_clipped_loss_values(ratio, advantage, expected_loss, expected_gradient):
    ratio = torch.tensor([ratio], requires_grad=True)
    loss = girm.compute_clipped_loss(ratio, torch.tensor([advantage]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(expected_loss)
    assert ratio.grad.item() == pytest.approx(expected_gradient)


def test_kl_penalty_has_a_gradient_outside_the_clip_range():
    log_ratio = torch.tensor([0.1, 1.0, 4.0]).log().requires_grad_()
    penalty = girm.compute_sampled_kl(log_ratio)
    penalty.backward()
    assert penalty.item() == pytest.approx((-0.9 + 2.302585 + 3 - 1.386294) / 3)
    assert log_ratio.grad.tolist() == pytest.approx([-0.3, 0, 1])


def test_clone_loss_ignores_outputs_beyond_a_saturated_action():
    output = torch.tensor([[3.0, -3, 3, 0.5]])
    action = torch.tensor([[1.0, -1, 0, 1]])
    assert girm.compute_clone_loss(output, action).item() == (9 + 0.25) / 4


@pytest.mark.parametrize("discrete", [False, True])
def test_actions_are_sampled_from_the_policy(discrete):
    agent = girm.Agent((1,), 3, build_args(girm, action_std=0.6), discrete)
    agent.actor[-1].bias.data = output = torch.tensor([0.5, -1, 0])
    action = girm.select_action(agent, np.zeros((4000, 1), np.float32), explore=True)
    if discrete:
        assert np.bincount(action) / 4000 == pytest.approx(output.softmax(0).numpy(), abs=0.03)
    else:
        assert action.mean(0) == pytest.approx(output.numpy(), abs=0.04)
        assert action.std(0) == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize(
    ("intrinsic", "expected"),
    [
        ("error", 3),
        ("adversarial", 1 / 2),
        ("near", 1 / (1 + 3 / (4 * 0.25))),
        ("constant", 1),
        ("state-norm", 4 / 3),
    ],
)
def test_intrinsic_reward_values(intrinsic, expected):
    args = build_args(girm, intrinsic=intrinsic, num_steps=1)
    agent = girm.Agent((3,), 1, args)
    agent.demo_error.fill_(0.25)
    agent.girm.normalizer.count.fill_(1)  # so its initial statistics, the identity, apply
    agent.girm.decoder.layers[-1].weight.data.zero_()
    agent.girm.decoder.layers[-1].bias.data = torch.tensor([-1.0, 0, 0])
    rollouts = {
        "observations": np.ones((1, 1, 3)),
        "actions": np.zeros((1, 1, 1)),
        "next_observations": np.array([[[2.0, 0, 0]]]),
    }
    assert girm.compute_intrinsic_reward(args, agent, rollouts).item() == pytest.approx(expected)


@pytest.mark.parametrize(("center_bonus", "expected_reward"), [(False, 1.125), (True, 1)])
def test_decayed_bonus_is_added_to_the_task_reward(center_bonus, expected_reward):
    settings = {"intrinsic": "constant", "beta": 2, "kappa": 0.5, "center_bonus": center_bonus}
    train(girm, total_timesteps=4, gamma=0, **settings)
    assert read_scalars("losses/intrinsic_reward") == [(4, 2 * 0.5**4)]
    assert load_checkpoint()["agent"]["return_scale"] == expected_reward  # the rewards' RMS


def test_first_visits_are_counted_per_env_and_episode():
    next_obs = np.array([[1, 2, 1, 2, 2], [2, 2, 3, 1, 3]]).T[..., None]
    done = np.array([[0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]).T
    assert girm.find_first_visits(next_obs, done).T.tolist() == [[1, 1, 0, 1, 0], [1, 0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("first_visit", "expected_bonus"), [(False, [1] * 4), (True, [1, 0, 0, 0])]
)
def test_repeated_observation_earns_one_bonus(first_visit, expected_bonus):
    args = build_args(girm, intrinsic="constant", beta=1, kappa=0, first_visit=first_visit)
    with girm.EpisodeRecorder(girm.make_env(args)) as env:
        buffer = girm.RolloutBuffer(env, None, args)  # four steps, all with the observation 0
        bonus, _ = girm.compute_bonus(args, girm.build_agent(args, env), buffer, step=0)
    assert bonus.flatten().tolist() == expected_bonus


def test_input_noise_applies_to_training_batches_only():
    module = girm.GIRM((1,), (1,), "cont", batch_size=4000, input_noise=0.5)
    zeros = np.zeros((4000, 1, 1), np.float32)
    rollouts = {"observations": zeros, "actions": zeros, "next_observations": zeros}
    [scored] = module.iterate_batches(rollouts, training=False)
    [trained] = module.iterate_batches(rollouts, training=True)
    assert [column.std() for column in scored] == [0, 0, 0]
    assert [column.std().item() for column in trained] == pytest.approx([0.5, 0, 0.5], abs=0.03)


@pytest.mark.parametrize("reuse_array", [False, True])
def test_no_transition_crosses_a_reset_or_joins_two_envs(reuse_array):
    env_kwargs = {"length": [2, 3], "reuse_array": reuse_array}
    train(girm, num_envs=3, num_steps=12, total_timesteps=36, env_kwargs=env_kwargs)
    buffer = load_checkpoint()["buffer"]
    assert (buffer["next_obs"] - buffer["obs"]).flatten().tolist() == [1] * 36


@pytest.mark.parametrize("layout", ["episodes", "shuffled"])
def test_vae_is_fitted_to_true_demonstration_pairs_only(layout):
    obs = np.arange(9) % 3
    if layout == "episodes":
        np.savez("demos", observations=obs, actions=np.zeros((9, 2)), timeouts=obs == 2)
    else:
        obs = np.random.default_rng(0).permutation(obs)
        np.savez("demos", observations=obs, actions=np.zeros((9, 2)), next_observations=obs + 1)
    train(girm, demos="demos.npz", **SHORT_PRETRAINING)
    demos = load_checkpoint()["buffer"]["demos"]
    assert len(demos["obs"]) == 9
    assert len(demos["observations"]) >= 6
    assert (demos["next_observations"] - demos["observations"] == 1).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_learns_with_observation_offset_1000(precision):
    task = {"env_id": "envs:Match-v0", "env_kwargs": {"offset": 1000}, "eval_episodes": 50}
    result = train(girm, total_timesteps=6400, beta=0, precision=precision, **task, **FAST_PPO)
    assert result["eval_return"] > -0.01


@pytest.mark.parametrize("shape", [(10, 10, 2), (2, 40, 40)])
def test_learns_from_uint8_images_and_exports_the_policy(shape):
    task = {"env_id": "envs:Dot-v0", "env_kwargs": {"shape": shape}, "eval_episodes": 20}
    assert train(girm, total_timesteps=488, **task, **FAST_PPO)["eval_return"] == 1
    assert load_checkpoint()["buffer"]["obs"].dtype == torch.uint8
    policy = load_policy("run")
    env = gym.make("envs:Dot-v0", shape=shape)
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        assert policy.act(obs.ravel()) == env.unwrapped.half


@pytest.mark.parametrize(("beta", "expect_solved"), [(0.05, True), (0, False)])
def test_intrinsic_reward_solves_deep_sea(beta, expect_solved):
    args = girm.Args(
        env_id="onefile_rl.tasks:DeepSea-v0",
        env_kwargs='{"size": 12}',
        beta=beta,
        total_timesteps=60_000,
        update_epochs=4,
        eval_episodes=1,
        compile=False,
        device="cpu",
    )
    assert (girm.train(args)["eval_return"] > 0.9) == expect_solved


@pytest.mark.parametrize(("center_bonus", "expected_return"), [(True, 1), (False, 0)])
def test_uncentred_bonus_penalises_termination_at_the_goal(center_bonus, expected_return):
    task = {"env_id": "FrozenLake-v1", "env_kwargs": {"desc": ["SG"], "is_slippery": False}}
    bonus = {"intrinsic": "constant", "beta": 1, "first_visit": False, "center_bonus": center_bonus}
    result = train(girm, total_timesteps=1600, gamma=0.9, **task, **bonus, **FAST_PPO)
    assert result["eval_return"] == expected_return


def write_line_demo(offset=0.0):
    """An episode that ends at 0.5, where the task's own reward would lead to 1."""
    obs = np.c_[0.05 * np.arange(10), np.arange(10) / 10]
    np.savez("demos", observations=obs + offset, actions=np.full((10, 1), 0.5))
    return {"env_id": "envs:Line-v0", "demos": "demos.npz"}


@pytest.mark.parametrize(
    ("overrides", "expect_imitation"),
    [({}, True), ({"intrinsic": "near"}, True), ({"intrinsic": "error"}, False)],
    ids=["default", "near", "error"],
)
def test_low_error_rewards_imitate_without_cloning(overrides, expect_imitation):
    settings = write_line_demo() | FAST_PPO | NO_CLONING | overrides
    result = train(girm, total_timesteps=4800, vae_steps=200, **settings)
    assert (abs(result["eval_return"] - 0.5) < 0.1) == expect_imitation


@pytest.mark.parametrize(
    ("overrides", "expect_vae_update"),
    [({}, True), ({"intrinsic": "near"}, False), ({"train_vae": False}, False)],
)
def test_imitation_ignores_the_task_reward(overrides, expect_vae_update):
    settings = write_line_demo() | SHORT_PRETRAINING | overrides
    train(girm, "initial", total_timesteps=1, **settings)
    train(girm, "a", **settings)
    train(girm, "b", env_kwargs={"reward_scale": -7}, **settings)
    assert torch.equal(load_actor_weights("a"), load_actor_weights("b"))
    initial = load_checkpoint("initial")["agent"]
    final = load_checkpoint("a")["agent"]
    changed = [name for name in final if not torch.equal(initial[name], final[name])]
    assert "actor.0.weight" in changed
    learned = [name for name in changed if "normalizer" not in name]
    assert any(name.startswith("girm.") for name in learned) == expect_vae_update


@pytest.mark.parametrize(
    ("overrides", "expected_counts"),
    [({}, [3, 3]), ({"intrinsic": "near"}, [3, 1]), ({"freeze_obs_statistics": True}, [1, 1])],
)
def test_imitation_statistics_follow_the_agent_unless_frozen(overrides, expected_counts):
    train(girm, total_timesteps=8, **write_line_demo() | SHORT_PRETRAINING | overrides)
    state = load_checkpoint()["agent"]
    assert [state["normalizer.count"], state["girm.normalizer.count"]] == expected_counts


@pytest.mark.parametrize("imitating", [False, True])
def test_no_train_vae_takes_no_vae_step(imitating):
    settings = write_line_demo() | SHORT_PRETRAINING if imitating else {}
    train(girm, train_vae=False, **settings)
    assert load_checkpoint()["agent"]["girm.optimizer.bias_correction1"] == 0
    assert read_scalars("losses/intrinsic_reward")[0][1] > 0


def test_imitates_a_function_and_then_the_resulting_run():
    settings = {"env_id": "CartPole-v1", "eval_episodes": 2, "vae_steps": 1, "batch_size": 64}
    settings |= {"clone_steps": 400, "total_timesteps": 1, "hidden_sizes": (32,)}
    first = train(girm, "first", expert="envs:cartpole_expert", **settings)
    second = train(girm, "second", expert="first", **settings)
    assert first["expert_return"] == 500
    assert first["eval_return"] > 300  # an untrained policy lasts about 10 steps
    assert second["expert_return"] > 300


class RescaledMatch(gym.ObservationWrapper):
    """Match-v0 with its observation scaled, and a second feature that is always 9.81."""

    def __init__(self, scale):
        super().__init__(envs.Match())
        self.scale = scale
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def observation(self, obs):
        return np.append(self.scale * obs, 9.81)


gym.register("RescaledMatch-v0", lambda scale: RescaledMatch(scale), max_episode_steps=1)


@pytest.mark.parametrize(("scale", "dtype"), [(1, np.float16), (1e-9, np.float64)])
def test_clones_despite_constant_and_tiny_features(scale, dtype):
    k = np.arange(-2, 3)
    obs = np.c_[scale * k / 10, np.full(5, 9.81)].astype(dtype)
    np.savez("demos", observations=obs, actions=k[:, None] / 4)
    task = {"env_id": "RescaledMatch-v0", "env_kwargs": {"scale": scale}, "eval_episodes": 20}
    pretraining = {"demos": "demos.npz", "clone_steps": 500, "vae_steps": 1}
    assert train(girm, total_timesteps=1, **task, **pretraining)["eval_return"] > -0.002


def test_demonstrations_that_float32_cannot_resolve_are_rejected():
    assert_rejected(girm, "demos.npz, observation 0 is 1.7e", **write_line_demo(offset=1.7e9))


def test_command_line_applies_the_imitation_defaults(monkeypatch):
    settings = write_line_demo() | SHORT_PRETRAINING | {"run_dir": "run", "action_std": 1.0}
    monkeypatch.setattr("sys.argv", ["girm.py", *build_argv(girm, **settings)])
    girm.main()
    config = json.loads(Path("run/config.json").read_text())
    assert config["intrinsic"] == "adversarial"
    assert config["action_std"] == 1  # explicit, although it equals the exploration default


def test_imitation_explores_more_without_a_clone():
    assert girm.Args(expert="shipped").action_std == 0.3
    assert girm.Args(expert="shipped", clone_steps=0).action_std == 0.4
    assert girm.Args(clone_steps=0).action_std == 1


@pytest.mark.parametrize("task", ["mujoco", "pixels", "imitation"])
def test_resume_within_a_rollout_is_exact(task):
    settings = {
        "mujoco": {"env_id": "Hopper-v5", "num_envs": 2},
        "pixels": {"env_id": "onefile_rl.tasks:MinAtar-v0"},
        "imitation": write_line_demo() | SHORT_PRETRAINING | {"critic_warmup": 20},
    }[task]
    train(girm, "uninterrupted", total_timesteps=60, **settings)
    train(girm, "resumed", total_timesteps=37, **settings)
    resume(girm, "resumed", total_timesteps=60)
    assert_same_state("uninterrupted", "resumed")


class TorchOptimizerAgent(girm.Agent):
    """A user's edit: torch's AdamW for the critic and the VAE."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        del self.critic_optimizer, self.girm.optimizer
        self.critic_optimizer = torch.optim.AdamW(self.critic.parameters())
        self.critic_optimizer.rate_scale = torch.ones(())  # receives the script's schedule
        self.girm.optimizer = torch.optim.AdamW(self.girm.parameters())


def test_torch_optimizers_resume_exactly(monkeypatch):
    monkeypatch.setattr(girm, "Agent", TorchOptimizerAgent)
    train(girm, "uninterrupted")
    train(girm, "resumed", total_timesteps=13)
    resume(girm, "resumed", total_timesteps=30)
    assert_same_state("uninterrupted", "resumed")


def test_format_1_run_resumes_without_the_later_kl_penalty():
    resume(girm, STORED_RUN, run_dir="run", total_timesteps=40)
    assert load_checkpoint()["settings"]["kl_coef"] == 0


@pytest.mark.parametrize("number", [1, 2, 3])
def test_stored_run_resumes_with_its_own_bonus_settings(number):
    resume(girm, ROOT / "tests" / "stored" / f"format-{number}" / "girm", run_dir="run")
    settings = load_checkpoint()["settings"]
    assert (settings["first_visit"], settings["center_bonus"]) == (False, False)
    assert (settings["kappa"], settings["freeze_obs_statistics"]) == (2.5e-5, False)


def test_format_1_imitation_run_keeps_its_reward_and_demonstrations():
    checkpoint = load_checkpoint(STORED_RUN)
    checkpoint["settings"] |= {"demos": "deleted.npz", "intrinsic": "near"}
    checkpoint["agent"]["demo_score"] = torch.tensor([-150.0, 2])
    demo_obs = torch.randn(6, 3)
    checkpoint["buffer"] = (checkpoint["buffer"][0], [demo_obs, torch.zeros(6, 1)])
    Path("run").mkdir()
    torch.save(checkpoint, "run/checkpoint.pt")
    with pytest.raises(girm.RunError, match="--intrinsic adversarial needs transitions"):
        resume(girm, total_timesteps=40, intrinsic="adversarial")
    assert resume(girm, total_timesteps=40)["expert_return"] == -150
    assert torch.equal(load_checkpoint()["buffer"]["demos"]["obs"], demo_obs)
    settings = load_checkpoint()["settings"]
    assert settings["intrinsic"] == "near"
    assert (settings["input_noise"], settings["freeze_obs_statistics"]) == (0, True)


def test_atari_runs_through_the_cnn():
    env_kwargs = {"game": "Pong", "max_episode_steps": 12}
    train(girm, env_id="onefile_rl.tasks:Atari-v0", env_kwargs=env_kwargs, total_timesteps=9)
    assert load_checkpoint()["buffer"]["obs"].shape == (4, 1, 4 * 84 * 84)
    assert read_scalars("losses/vae_recon")[0][1] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_steps": 65, "num_minibatches": 2}, "a divisor of the rollout's 65 steps"),
        ({"num_minibatches": 4}, "leaves 2 or more in each"),
        ({"num_steps": 10**15}, "lower --num-steps or --num-envs"),
        ({"intrinsic": "near"}, "--intrinsic must be one of .* without --demos"),
        ({"demos": "missing.npz"}, "missing.npz"),
        ({"expert": "missing"}, "missing"),
        ({"demos": "a.npz", "expert": "b"}, "--expert must be omitted with --demos"),
        ({"freeze_obs_statistics": True}, "--freeze-obs-statistics must be used with --demos"),
        ({"input_noise": -1}, "--input-noise must be 0 or more"),
        ({"beta": -1}, "--beta must be 0 or more"),
    ],
)
def test_invalid_args_are_rejected(overrides, message):
    assert_rejected(girm, message, **overrides)
