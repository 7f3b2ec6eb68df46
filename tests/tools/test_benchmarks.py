"""The benchmarks' instruments and arithmetic. No test depends on how long anything takes."""

import importlib.util
import json
import sys
from dataclasses import fields
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sac
from helpers import SCRIPTS
from onefile_rl import dpg_bandit, phases, speed, time_to_return
from onefile_rl.timing import harness, monitors, trainers
from onefile_rl.timing.monitors import Case

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="pins cores and reads /proc")
STUB_SCRIPT = """
import dataclasses, gymnasium as gym

Args = dataclasses.make_dataclass("Args", {names})

def train(args):
    assert args.hidden_sizes == (8, 8), args.hidden_sizes
    env = gym.make(args.env_id)
    while True:
        env.reset()
        env.step(env.action_space.sample())
"""


def read_results(capsys):
    lines = filter(None, capsys.readouterr().out.splitlines())
    return [json.loads(line.removeprefix(monitors.RESULT_PREFIX)) for line in lines]


def test_ratios_compare_measurements_of_the_same_repeat():
    def make_measurements(*rates):
        return [
            {"steps_per_second": rate, "startup_seconds": seconds, "peak_megabytes": 300}
            for rate, seconds in zip(rates, (20, 2, 3), strict=True)
        ]

    results = {"ours": make_measurements(400, 300, 900), "sbx": make_measurements(100, 300, 300)}
    assert speed.format_rows(speed.Args(), Case(), results, "sbx").splitlines() == [
        "| SAC, HalfCheetah-v5, width 256, 1 core | onefile-rl | 400 | 300-900 | 3.00x | 20.0 "
        "| 2.5 | 300 |",
        "|  | SBX | 300 | 100-300 |  | 20.0 | 2.5 | 300 |",
    ]


def test_only_the_speed_table_is_replaced():
    page = f"| a |\n\n{speed.HEADER.format('SBX')}| old |\n| older |\n\n| b |\n"
    assert speed.replace_table(page, "new\n") == "| a |\n\nnew\n\n| b |\n"
    assert "new\n" in speed.replace_table(speed.PAGE_PATH.read_text("utf-8"), "new\n")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "diayn"}, "sbx has no diayn"),
        ({"algorithm": "ddpg", "contenders": ("rltools",)}, "rltools has no ddpg"),
        ({"contenders": ("ours", "baseline")}, "baseline needs --baseline"),
        ({"envs": 4}, "--envs must be 1"),
        ({"repeats": 0}, "must be above 0"),
    ],
)
def test_invalid_case_is_rejected(changes, message):
    with pytest.raises(harness.MeasurementError, match=message):
        speed.main(speed.Args(**changes))


@pytest.mark.parametrize("algorithm", ["sac", "ddpg", "diayn"])
def test_equal_work_has_two_plain_hidden_layers_in_every_network(algorithm):
    script = SCRIPTS[algorithm]
    field_names = {field.name for field in fields(script.Args)}
    case = Case(algorithm=algorithm, width=7, batch_size=9)
    args = script.Args(**trainers.get_equal_work_settings(case, field_names))
    assert (args.batch_size, args.updates_per_step, args.num_envs) == (9, 1, 1)
    if algorithm != "diayn":
        shapes = {tuple(x.shape) for x in script.Agent(3, 1, args).parameters() if x.ndim == 2}
        assert {dim for shape in shapes for dim in shape if dim > 4} == {7}
        assert "Norm(" not in str(script.Agent(3, 1, args).critic)


@linux_only
def test_peer_and_baseline_checkout_are_measured(capsys):
    names = "env_id total_timesteps seed device num_threads eval_freq learning_starts".split()
    names += ["hidden_sizes", "num_envs", "batch_size"]
    Path("other/algos").mkdir(parents=True)
    Path("other/algos/ddpg.py").write_text(STUB_SCRIPT.format(names=names))
    settings = {"algorithm": "ddpg", "env_id": "Pendulum-v1", "seconds": 0, "repeats": 1}
    settings |= {"baseline": Path("other"), "contenders": ("baseline", "sb3")}
    speed.main(speed.Args(width=8, **settings))
    header, _, baseline_row, peer_row = capsys.readouterr().out.splitlines()
    assert "| against baseline |" in header
    assert "| baseline |" in baseline_row
    assert "| Stable-Baselines3 |" in peer_row
    with pytest.raises(harness.MeasurementError, match=r"AssertionError: \(9, 9\)"):
        speed.main(speed.Args(width=9, **settings))


@pytest.mark.parametrize(
    ("case", "step_count", "expected"),
    [
        # The clock ticks once a step, from 0. Timing starts 32 steps after the first update.
        (Case(min_steps=5, min_seconds=10), 512 + 32 + 11, (1, 514)),
        (Case(algorithm="ppo", env_count=16, min_seconds=0), 128 + 32 + 129, (16, 130)),
    ],
)
def test_throughput_is_measured_after_the_warmup(case, step_count, expected, monkeypatch, capsys):
    env = monitors.ThroughputMonitor(gym.make("Pendulum-v1").unwrapped, case)
    env.reset()
    monkeypatch.setattr(monitors.time, "time", count().__next__)
    for _ in range(step_count):
        env.step(np.zeros(1))
    (result,) = read_results(capsys)
    assert (result["steps_per_second"], result["startup_seconds"]) == expected


def test_target_return_needs_ten_training_episodes(monkeypatch, capsys):
    monkeypatch.setattr(monitors.TargetReturnMonitor, "training_instance", None)
    training_env, evaluation_env = (
        monitors.TargetReturnMonitor(gym.make("envs:Counter-v0"), Case(max_cpu_seconds=1e9), 3)
        for _ in range(2)
    )
    for env in [training_env, *[evaluation_env] * 10, *[training_env] * 9]:
        assert not read_results(capsys)
        env.reset()
        terminated = False
        while not terminated:
            _, _, terminated, _, _ = env.step(np.zeros(2))
    (result,) = read_results(capsys)
    assert (result["reached"], result["step_count"], result["mean_return"]) == (True, 30, 3)


def test_sbx_is_given_our_settings():
    args = sac.Args(n_step=3, updates_per_step=0.5, layer_norm=True, initial_alpha=0.1, q_lr=0.02)
    settings = time_to_return.convert_to_sbx_settings(args)
    assert (settings["gradient_steps"], settings["train_freq"]) == (1, 2)
    assert (settings["n_steps"], settings["qf_learning_rate"]) == (3, 0.02)
    assert settings["ent_coef"] == "auto_0.1"
    assert settings["policy_kwargs"]["layer_norm"]


def test_phase_is_the_function_that_train_calls():
    path = Path("script.py").resolve()
    path.write_text(
        "import sys\n"
        "def step_env(): return sys._getframe()\n"
        "def evaluate(): return step_env()\n"
        "def train(): return [step_env(), evaluate(), (lambda: evaluate())(), sys._getframe()]\n"
    )
    spec = importlib.util.spec_from_file_location("script", path)
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    names = [phases.get_phase(frame, str(path)) for frame in [*script.train(), script.evaluate()]]
    assert names == ["step_env", "evaluate", "evaluate", "train", "other"]


def test_small_phases_are_merged():
    lines = phases.format_table({"other": 1, "log": 0.1, "update": 98.9}).splitlines()
    assert lines[0] == "100.0 s in all"
    assert lines[4:] == ["| update | 98.9 | 98.9% |", "| other | 1.1 | 1.1% |"]


@pytest.mark.parametrize(
    "gradient", [dpg_bandit.compute_deterministic_gradient, dpg_bandit.compute_stochastic_gradient]
)
def test_bandit_learner_approaches_the_optimum(gradient):
    settings = np.array([[1.0, 0.003, 0.3]])
    costs = np.median(dpg_bandit.train_bandit(gradient, settings, 10, range(5), 3000)[:, 0], 1)
    assert costs[-1] < costs[0] / 50
