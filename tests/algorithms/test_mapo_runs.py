"""Runs of mapo.py: learning, resuming, logs, a user's task, the warm start's cache and actors."""

import importlib
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import mapo
from helpers import (
    ROOT,
    assert_rejected,
    assert_same_state,
    edit_constructor,
    load_actor_weights,
    load_buffer,
    load_checkpoint,
    read_scalars,
    resume,
    train,
)

LOCK = {
    "env_kwargs": {"length": 6},
    "search_steps": 100,
    "bloom_capacity": 50_000,
    "hidden_sizes": (32,),
    "batch_size": 8,
    "learning_rate": 0.01,
    "total_updates": 60,
    "eval_episodes": 30,
}
USER_TASK = """
import gymnasium as gym
import numpy as np

SEARCHED = []


class State:
    binds = -1
    seen = [1.0]

    def __init__(self, tokens=()):
        self.tokens = tokens
        self.valid = [] if tokens else [0, 1, 2]

    def then(self, token):
        return State((token,))


class Problem:
    start = State

    def __init__(self, index):
        self.index = index

    def features(self):
        return np.ones((2, 1)), np.ones((1, 1)), np.ones((1, 2, 1))

    def reward(self, state):
        return np.float64(state.tokens in [(1,), (2,)])

    def promising(self, state):
        SEARCHED.append(self.index)
        return state.valid

    def show(self, state):
        return {"program": np.array(state.tokens), "answer": np.int64(state.tokens[0])}


class Task(gym.Env):
    num_tokens = 2
    num_variables = 0
    fingerprint = "v1"

    def problems(self, split):
        return [Problem(index) for index in range(100)]


gym.register("Mine-v0", Task)
"""


@pytest.fixture
def write_task(monkeypatch):
    """Writes and imports USER_TASK with one replacement, and returns its module."""
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_task():
        sys.modules.pop("my_task", None)
        gym.registry.pop("Mine-v0", None)

    def write_task(old="", new=""):
        assert old in USER_TASK
        unload_task()
        Path("my_task.py").write_text(USER_TASK.replace(old, new))
        importlib.invalidate_caches()
        return importlib.import_module("my_task")

    yield write_task
    unload_task()


def train_user_task(directory="run", **changes):
    settings = {"env_id": "my_task:Mine-v0", "total_updates": 1, "exploring_rollouts": False}
    return train(mapo, directory, **settings | changes)


def load_programs(directory="run"):
    programs = mapo.ProgramTable({} for _ in range(400))
    programs.load_state_dict(load_buffer(directory)["programs"])
    return programs


def call_after_update(monkeypatch, callback):
    update_agent = mapo.update_agent

    def update_and_call(args, agent, batch, step):
        metrics = update_agent(args, agent, batch, step)
        callback(agent, step + 1)
        return metrics

    monkeypatch.setattr(mapo, "update_agent", update_and_call)


@pytest.mark.parametrize(
    ("changes", "learns"),
    [
        *(({"objective": name}, True) for name in ("mapo", "mml", "hard-em", "iml")),
        ({"precision": "bf16"}, True),
        ({"objective": "reinforce"}, False),
        ({"explore": False}, False),
    ],
    ids=str,
)
def test_rare_reward_is_learned_only_with_a_filled_memory(changes, learns):
    accuracy = train(mapo, **LOCK | changes)["eval_accuracy"]
    assert (accuracy == 1) == learns
    lines = Path("run/predictions-dev.jsonl").read_text().splitlines()
    assert np.mean([json.loads(line)["correct"] for line in lines]) == accuracy


@pytest.mark.parametrize(
    ("changes", "has_searched", "has_explored"),
    [
        ({}, True, True),
        ({"warm_start": False}, False, True),
        ({"exploring_rollouts": False}, True, False),
        ({"explore": False}, False, False),
    ],
    ids=str,
)
def test_warm_start_and_exploration_are_separate(write_task, changes, has_searched, has_explored):
    write_task()
    settings = {"env_id": "my_task:Mine-v0", "total_updates": 1, "batch_size": 100}
    train(mapo, **settings | changes | {"bloom_capacity": 5000})
    exhausted = mapo.BloomFilter(5000, mapo.Args.bloom_error_rate)
    exhausted.load_state_dict(load_buffer()["exhausted"])
    assert all(len(programs) == 2 for programs in load_programs()[:100]) == has_searched
    assert any((index, 0) in exhausted for index in range(100)) == has_explored


def test_metrics_are_logged_every_10_updates():
    train(mapo, total_updates=25)
    for name in ("memory_probability", "clipped_share", "sample_reward", "actor_loss"):
        assert [step for step, _ in read_scalars(f"losses/{name}")] == [10, 20, 25]


@pytest.mark.parametrize("env_id", ["envs:Lock-v0", "Arithmetic-v0"])
def test_resumed_run_equals_an_unbroken_one(env_id, monkeypatch):
    if env_id == "Arithmetic-v0":  # the default task needs nothing from the package
        for name in ["onefile_rl", *(x for x in sys.modules if x.startswith("onefile_rl."))]:
            monkeypatch.setitem(sys.modules, name, None)
    whole = train(mapo, "whole", env_id=env_id, eval_freq=7, save_freq=4)
    train(mapo, "parts", env_id=env_id, total_updates=17)
    assert resume(mapo, "parts", total_updates=30)["eval_return"] == whole["eval_return"]
    assert_same_state("whole", "parts")
    assert load_buffer("parts")["exhausted"].any()


def test_resume_applies_a_new_learning_rate():
    train(mapo, total_updates=5)
    before = load_actor_weights()
    resume(mapo, total_updates=10, learning_rate=1e-9)
    torch.testing.assert_close(load_actor_weights(), before, atol=1e-7, rtol=0)


def test_added_optimizer_scheduler_and_array_resume_exactly(monkeypatch):
    memories = []

    def add_scheduler(agent):
        agent.actor_optimizer = torch.optim.AdamW(agent.actor.parameters(), 0.01)
        agent.scheduler = torch.optim.lr_scheduler.StepLR(agent.actor_optimizer, 7, 0.5)

    def add_priorities(memory):
        memory.priorities = np.zeros(len(memory.programs))
        memories.append(memory)

    def advance_schedules(agent, step):
        agent.scheduler.step()
        memories[-1].priorities[step] = step

    edit_constructor(monkeypatch, mapo.Agent, add_scheduler)
    edit_constructor(monkeypatch, mapo.Memory, add_priorities)
    call_after_update(monkeypatch, advance_schedules)
    train(mapo, "whole")
    train(mapo, "parts", total_updates=17)
    resume(mapo, "parts", total_updates=30)
    assert_same_state("whole", "parts")
    assert load_buffer("parts")["priorities"].sum() == sum(range(31))


def test_interrupt_saves_first(monkeypatch):
    train(mapo, "whole")
    call_after_update(
        monkeypatch, lambda _, step: step == 11 and signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        train(mapo)
    assert load_checkpoint()["step"] == 11
    resume(mapo)
    assert_same_state("run", "whole")


def test_format_1_keeps_its_adam_moments_and_settings():
    stored = ROOT / "tests/stored/format-1/mapo"
    resume(mapo, stored, run_dir="run")
    checkpoint = load_checkpoint()
    moments = checkpoint["agent_attributes"]["actor_optimizer"]["state"][3]
    assert torch.equal(moments["exp_avg"], load_checkpoint(stored)["agent"]["actor_adam.means.3"])
    assert moments["step"] == 30
    assert checkpoint["settings"]["min_weight"] == 0
    assert json.loads(Path("run/result.json").read_text())["held_out"] is False


def test_user_task_needs_no_spaces_and_may_return_numpy_values(write_task):
    write_task()
    assert train_user_task(total_updates=20, learning_rate=0.05)["eval_accuracy"] == 1
    assert json.loads(Path("run/predictions-dev.jsonl").read_text())["program"] in ([1], [2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("np.ones((1, 2, 1))", "np.ones((1, 2, 0))", r"`features\(\)` of Problem.*f above 0"),
        ("np.ones((1, 2, 1))", "np.ones((2, 1, 1))", r"`features\(\)`.*\(2, 1, 1\)"),
        ("np.ones((2, 1)), ", "", r"`features\(\)`"),
        ("np.ones((2, 1))", "np.ones((2, 1 + (self.index == 57)))", "problem 57 .* widths"),
        ("num_tokens", "token_count", "Task has no `num_tokens`"),
        ("def problems", "def load", "Task has no `problems`"),
        ("def show", "def display", "Problem has no `show`"),
        ("binds = -1", "", "State has no `binds`"),
        ("binds = -1", "binds = 0", "`state.binds`"),
        ("seen = [1.0]", "seen = 1.0", "`state.seen`"),
        ("[0, 1, 2]", "[0, 1, 3]", "`state.valid` of Problem must be below 3"),
        ("[0, 1, 2]", "[]", r"`start\(\).valid`"),
        ("return np.float64", "np.float64", r"`reward\(\)` of Problem must be a number, not None"),
        ("range(100)", "range(0)", "has no dev problems"),
    ],
)
def test_invalid_task_is_rejected_by_member_name(write_task, old, new, message):
    write_task(old, new)
    assert_rejected(mapo, message, env_id="my_task:Mine-v0")


def test_bug_in_a_task_keeps_its_exception(write_task):
    write_task("range(100)", "range(int('x'))")
    with pytest.raises(ValueError, match="invalid literal"):
        train_user_task()


def test_exception_in_mid_run_saves_first(write_task, monkeypatch):
    module = write_task()
    call_after_update(monkeypatch, lambda _, step: step == 7 and delattr(module.Problem, "reward"))
    with pytest.raises(AttributeError, match="reward"):
        train_user_task(total_updates=30)
    assert load_checkpoint()["step"] == 7


def test_warm_start_is_cached_until_the_task_changes(write_task):
    assert 99 in search_with(write_task(), "first")
    assert 99 not in search_with(write_task(), "cached")
    assert load_programs("cached") == load_programs("first")
    assert 99 in search_with(write_task('"v1"', '"v2"'), "new-data")

    edit = "return state.valid[: 2 if self.index == 99 else 3]"
    assert 99 in search_with(write_task("return state.valid", edit), "new-source")
    assert list(load_programs("new-source")[99]) == [(1,)]

    module = write_task()
    module.Problem.promising = lambda _, state: state.valid[:2]
    train_user_task("patched")
    assert list(load_programs("patched")[99]) == [(1,)]


def search_with(module, directory):
    """The indices of the problems that a run's warm start searches."""
    train_user_task(directory)
    return module.SEARCHED


def test_actors_learn_survive_a_kill_and_do_not_block_an_interrupt(monkeypatch, capsys):
    import ray

    memories = []
    known = []
    stopped_ids = []

    def get_actor_ids():
        actors = [x for x in ray._private.state.actors().values() if x["State"] == "ALIVE"]
        assert {actor["Address"]["IPAddress"] for actor in actors} == {"127.0.0.1"}
        return [actor["Pid"] for actor in actors]

    def disturb_actors(_, step):
        if step == 40:
            known.extend(map(set, memories[0].programs))
            os.kill(get_actor_ids()[0], signal.SIGKILL)
        if step == 80:
            stopped_ids.extend(get_actor_ids())
            for process_id in stopped_ids:
                os.kill(process_id, signal.SIGSTOP)
            threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()

    edit_constructor(monkeypatch, mapo.Memory, memories.append)
    call_after_update(monkeypatch, disturb_actors)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    changes = {"env_kwargs": {"length": 3}, "warm_start": False, "total_updates": 1000}
    try:
        with pytest.raises(KeyboardInterrupt):
            train(mapo, num_actors=2, sync_every=3, **LOCK | changes)
    finally:
        for process_id in stopped_ids:
            with suppress(ProcessLookupError):
                os.kill(process_id, signal.SIGKILL)
    assert "was lost" in capsys.readouterr().out
    assert 80 <= load_checkpoint()["step"] <= 82
    assert sum(map(len, known)) > 10
    assert all(map(set.issubset, known, load_programs(), strict=True))
    assert resume(mapo, eval_only=True)["eval_accuracy"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "Taxy-v4"}, "Did you mean: `Taxi`"),
        ({"env_id": "Arithmetic-v0", "capture_video": True}, "no rgb_array for --capture-video"),
        ({"env_id": "Arithmetic-v0", "env_kwargs": {"size": 3}}, "--env-kwargs must be '{}'"),
        ({"env_kwargs": "{g: 1}"}, "--env-kwargs must be a JSON object"),
        ({"bloom_capacity": 10**13}, "lower --bloom-capacity"),
        ({"bloom_error_rate": 1}, "--bloom-error-rate must be above 0 and below 1"),
        ({"hidden_sizes": (8, 16)}, "one width, repeated"),
        ({"ask": ("a.csv", "who", "won?")}, "--ask must be a table and a question in quotes"),
        ({"num_actors": 401}, "--num-actors must be at most one per problem"),
        ({"compile": True}, "cannot compile"),
    ],
)
def test_invalid_settings_are_rejected(changes, message):
    assert_rejected(mapo, message, **changes)
