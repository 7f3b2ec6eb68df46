"""The docs' Python examples and diffs run, and so do their commands, at a tiny budget."""

import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro

import sac
from helpers import (
    COMMON,
    ROOT,
    SCRIPTS,
    TINY,
    assert_same_state,
    build_args,
    build_argv,
    get_budget_field,
    load_actor_weights,
    read_scalars,
    resume,
    train,
)
from onefile_rl import sweep

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("algos/*.py"))]
# These need a download, a cluster, the peers or minutes, so only their flags are checked.
PARSE_ONLY = (
    r"WikiTables|--ask|--num-actors|--ray-address|speed|time_to_return|bandit|cs285|report.py$"
    r"|ship_experts|--publish"
)
PRESERVED_FIELDS = {"env_id", "expert", "noise", "num_skills", "plot"}


def find_commands(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    found = re.findall(r"(?m)^ *python ((?:algos|benchmarks)/\w+\.py[^#\n]*)", text)
    return [shlex.split(command) for command in found]


def find_blocks(page_name, language="python"):
    text = (ROOT / "docs" / page_name).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def with_small_budget(script, train_function):
    """`train_function` with the given settings, except the sizes of the run and its episodes."""

    def train_briefly(args):
        small = COMMON | TINY[script.ALGORITHM] | {"hidden_sizes": (8, 8)}
        small = {name: small[name] for name in small.keys() - PRESERVED_FIELDS}
        if args.resume:
            small = {} if args.eval_only else {get_budget_field(script): 40}
        elif script.ALGORITHM != "mapo":
            small["env_kwargs"] = json.dumps(json.loads(args.env_kwargs) | {"max_episode_steps": 5})
        if script.ALGORITHM == "bc_dagger":
            small["rounds"] = min(args.rounds, 2)
        elif script.ALGORITHM == "girm":
            small |= {"vae_steps": 2, "clone_steps": 2}
        elif script.ALGORITHM == "mapo":
            small["total_updates"] = 2
        vars(args).update(small)
        return train_function(args)

    return train_briefly


def create_example_inputs(page):
    """The files that the docs assume their reader has."""
    task = {"env_id": "Hopper-v5", "env_kwargs": {"max_episode_steps": 5}}
    if page.stem in ("mapo", "tables"):
        train(SCRIPTS["mapo"], "runs/NAME")
    elif page.stem == "diayn":
        train(SCRIPTS["diayn"], "runs/NAME", num_skills=4, **task)
    else:
        train(sac, "runs/NAME", **task)
    np.savez(
        "hopper.npz", observations=np.eye(9, 11), actions=np.eye(9, 3), dones=np.arange(9) == 8
    )
    np.save("states.npy", np.zeros((4, 11)))
    Path("my.py").write_text("def act(obs): return obs[:3]")


@pytest.mark.parametrize("page", [x for x in PAGES if find_commands(x)], ids=lambda x: x.name)
def test_commands_of_a_page_run_in_order(page, monkeypatch):
    create_example_inputs(page)
    train_functions = {name: script.train for name, script in SCRIPTS.items()}
    for argv in find_commands(page):
        name = Path(argv[0]).stem
        parse_only = re.search(PARSE_ONLY, " ".join(argv))
        if name == "sweep":
            args = sweep.parse_args(argv[1:])
            assert sweep.plan_jobs(args)
            if not parse_only:  # its runs are processes, so one tiny run replaces them
                flags = " ".join(build_argv(sac, env_id=None))
                tiny = sweep.Args(env_ids=("Pendulum-v1",), seeds=(1,), flags=flags, out=args.out)
                assert not sweep.run_sweep(tiny)
            continue
        if "retrieval" in argv:
            argv += ["--episodes", "1"]
        if name == "phases":
            argv = argv[1:]
            name = argv[0]
        monkeypatch.setattr(sys, "argv", argv)
        if script := SCRIPTS.get(name):
            train_briefly = with_small_budget(script, train_functions[name])
            monkeypatch.setattr(script, "train", id if parse_only else train_briefly)
            script.main()
        elif not parse_only:
            runpy.run_path(str(ROOT / argv[0]), run_name="__main__")
        elif name in ("speed", "time_to_return", "report", "ship_experts"):
            tyro.cli(importlib.import_module(f"onefile_rl.{name}").Args)


def test_every_algorithm_page_has_the_same_sections(script):
    text = (ROOT / "docs" / f"{script.ALGORITHM}.md").read_text("utf-8")
    sections = re.findall(r"(?m)^## (.*)", text)
    assert sections[:4] == ["Usage", "Metrics", "Differences from the paper", "Results"]


@pytest.mark.parametrize("page", [x for x in PAGES if x.suffix == ".md"], ids=lambda x: x.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_policy_examples_act_as_the_agent_does():
    train(sac, "runs/pendulum", env_id="Pendulum-v1")
    args = sac.Args(resume="runs/pendulum")
    agent = sac.Agent(3, 1, args)
    sac.load_agent(args, agent)
    module_example, plain_example = find_blocks("runs.md")

    exec(module_example, variables := {})
    expected = 2 * sac.select_action(agent, np.zeros((8, 3), np.float32), explore=False)
    np.testing.assert_allclose(variables["actions"], expected, atol=1e-6)

    exec(plain_example, variables := {})
    expected = 2 * sac.select_action(agent, variables["obs"][None], explore=False)[0]
    np.testing.assert_allclose(variables["action"], expected, atol=1e-6)


def test_reward_example_pays_less_for_familiar_transitions():
    exec(find_blocks("girm.md")[0], variables := {})
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(64, 8, 4))
    actions = rng.integers(2, size=(64, 8))
    rollout = obs, actions, np.ones((64, 8)), obs + actions[..., None]
    rewards = [variables["with_bonus"](*rollout, step=0) for _ in range(40)]
    assert rewards[0].shape == (64, 8)
    assert 0 < (rewards[-1] - 1).mean() < (rewards[0] - 1).mean() / 2


def test_wrapper_example_logs_the_raw_return():
    Path("wrapped_env.py").write_text(find_blocks("adapting.md")[0])
    changes = {"total_timesteps": 200, "learning_starts": 199}
    train(sac, "wrapped", env_id="wrapped_env:Toy-v0", **changes)
    train(sac, "plain", env_id="Pendulum-v1", **changes)
    ((_, expected),) = read_scalars("charts/episodic_return", "plain")
    assert read_scalars("charts/episodic_return", "wrapped") == [(200, pytest.approx(expected))]


def test_optuna_example(monkeypatch):
    def build_small_args(**settings):
        return build_args(sac, **settings | {"total_timesteps": 30})

    monkeypatch.setattr("onefile_rl.sac.Args", build_small_args)
    monkeypatch.setattr("onefile_rl.sac.train", sac.train)
    exec(find_blocks("adapting.md")[1], {})
    assert len(list(Path("runs").glob("*/result.json"))) == 2


def apply_diff(source, diff):
    for hunk in re.split(r"(?m)^@@.*\n", diff)[1:]:
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        after = "".join(line[1:] for line in lines if line[0] != "-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    return source


@pytest.mark.parametrize("index", range(len(find_blocks("adapting.md", "diff"))))
def test_edited_copy_trains_and_resumes_exactly(index, monkeypatch, capsys, trace_only):
    diff = find_blocks("adapting.md", "diff")[index]
    source = apply_diff(Path(sac.__file__).read_text("utf-8"), diff)
    Path(f"edited_{index}.py").write_text(source, "utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    edited = importlib.import_module(f"edited_{index}")

    changes = {"env_id": "envs:Line-v0", "policy_frequency": 1}
    train(edited, "whole", **changes)
    train(edited, "parts", total_timesteps=18, **changes)
    resume(edited, "parts", total_timesteps=30)
    assert_same_state("whole", "parts")
    train(sac, "unedited", **changes)
    assert not torch.equal(load_actor_weights("whole"), load_actor_weights("unedited"))

    train(edited, "compiled", compile=True, **changes)
    assert ("Training uncompiled" in capsys.readouterr().out) == ("torch.optim" in diff)
    torch.testing.assert_close(load_actor_weights("compiled"), load_actor_weights("whole"))
