"""Short runs of the scripts, and readers for what they leave behind."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from copies import ALGOS, OWNERS

ROOT = ALGOS.parent
SCRIPTS = {name: importlib.import_module(name) for name in OWNERS}

COMMON = {
    "env_id": "envs:Counter-v0",
    "hidden_sizes": (8,),
    "batch_size": 8,
    "eval_freq": 0,
    "eval_episodes": 1,
    "compile": False,
    "precision": "fp32",
    "device": "cpu",
}
REPLAY = {"num_envs": 1, "total_timesteps": 30, "learning_starts": 10, "updates_per_step": 1}
TINY = {  # 30 steps of each script
    "sac": REPLAY | {"n_step": 1},
    "ddpg": REPLAY | {"n_step": 1, "noise": "ou"},
    "diayn": REPLAY | {"n_step": 1, "num_skills": 3, "best_skill_n_rollouts": 1, "plot": False},
    "bc_dagger": {
        "expert": "envs:constant_expert",
        "rounds": 30,
        "gradient_steps": 1,
        "transitions_per_round": 1,
    },
    "girm": {
        "total_timesteps": 30,
        "num_envs": 1,
        "num_steps": 4,
        "update_epochs": 1,
        "num_minibatches": 2,
        "latent_dim": 4,
    },
    "mapo": {
        "env_id": "envs:Lock-v0",
        "total_updates": 30,
        "batch_size": 2,
        "search_steps": 3,
        "bloom_capacity": 500,
    },
}


def parametrize_scripts(*names):
    """Narrows the `script` fixture."""
    return pytest.mark.parametrize("script", names, indirect=True)


off_policy_scripts = parametrize_scripts("sac", "diayn", "ddpg")  # update from a replay buffer
transition_budget_scripts = parametrize_scripts(
    "sac", "diayn", "ddpg", "girm"
)  # count their budget in transitions
control_scripts = parametrize_scripts(
    "sac", "diayn", "ddpg", "bc_dagger", "girm"
)  # map observations to actions


class UnpicklingSentinel:
    """Unpickling this makes the directory `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def normalize_overrides(script, changes):
    """`env_kwargs` may be a dict, and `total_timesteps` stands for any script's budget."""
    changes = dict(changes)
    if isinstance(changes.get("env_kwargs"), dict):
        changes["env_kwargs"] = json.dumps(changes["env_kwargs"])
    if "total_timesteps" in changes:
        changes[get_budget_field(script)] = changes.pop("total_timesteps")
    return changes


def get_budget_field(script):
    return {"bc_dagger": "rounds", "mapo": "total_updates"}.get(script.ALGORITHM, "total_timesteps")


def build_settings(script, **changes):
    """Settings for a run of a fraction of a second."""
    return COMMON | TINY[script.ALGORITHM] | normalize_overrides(script, changes)


def build_args(script, **changes):
    return script.Args(**build_settings(script, **changes))


def train(script, directory="run", **changes):
    return script.train(build_args(script, run_dir=directory, **changes))


def resume(script, directory="run", **changes):
    return script.train(script.Args(resume=directory, **normalize_overrides(script, changes)))


def build_argv(script, **changes):
    argv = []
    for name, value in build_settings(script, **changes).items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            argv.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            argv += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return argv


def run_python(*argv, **environment):
    """Run Python in a new process that can import tests/envs.py, unless PYTHONPATH is given."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | environment
    command = [sys.executable, *map(str, argv)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


def load_checkpoint(directory="run"):
    return torch.load(Path(directory, "checkpoint.pt"), weights_only=True)


def load_buffer(directory="run"):
    return load_checkpoint(directory)["buffer"]


def get_budget_flag(script):
    return "--" + get_budget_field(script).replace("_", "-")


def assert_same_state(first, second):
    """Weights, targets, optimisers, statistics, buffer, episodes and generators, bit for bit."""
    a, b = map(load_checkpoint, (first, second))
    for key in ("step", "agent", "agent_attributes", "buffer", "envs", "rng"):
        assert_identical(a[key], b[key], key)


def assert_identical(a, b, path):
    if isinstance(a, dict):
        assert a.keys() == b.keys(), path
        for key in a:
            assert_identical(a[key], b[key], f"{path}.{key}")
    elif isinstance(a, list | tuple):
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_identical(*pair, f"{path}.{index}")
    else:
        assert torch.equal(a, b) if torch.is_tensor(a) else a == b, path


def edit_constructor(monkeypatch, owner, edit):
    """Call `edit` on each new instance of `owner`, as lines added to its `__init__` would."""
    original = owner.__init__

    def construct(instance, *args, **kwargs):
        original(instance, *args, **kwargs)
        edit(instance)

    monkeypatch.setattr(owner, "__init__", construct)


def assert_rejected(script, message, **changes):
    before = sorted(os.listdir())
    with pytest.raises(script.RunError, match=message):
        train(script, None, **changes)
    assert sorted(os.listdir()) == before


def load_actor_weights(directory="run"):
    agent = load_checkpoint(directory)["agent"]
    return torch.cat([x.flatten() for name, x in agent.items() if name.startswith("actor.")])


def read_scalars(tag, directory="run"):
    """The (step, value) pairs that TensorBoard would show."""
    events = EventAccumulator(str(directory)).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def read_directory(directory="run"):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}
