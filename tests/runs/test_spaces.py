"""Action bounds, observation spaces and users' own envs."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import envs
import sac
from helpers import (
    build_args,
    build_argv,
    control_scripts,
    get_budget_flag,
    load_buffer,
    off_policy_scripts,
    resume,
    run_python,
    train,
)

bounds = st.floats(allow_nan=False, allow_infinity=False, width=32)


@given(bounds, bounds, st.floats(-1, 1, width=32))
def test_actions_stay_inside_any_finite_bounds(a, b, action):
    space = spaces.Box(np.float32([min(a, b)] * 3), np.float32([max(a, b)] * 3))
    env = envs.Counter()
    env.action_space = space
    assert space.contains(sac.ScaleAction(env).action(np.float32([-1, action, 1])))


@off_policy_scripts
def test_asymmetric_bounds(script):
    to_env = script.make_env(build_args(script, env_kwargs={"actions": "asymmetric"})).env.action
    envs.CREATED.clear()
    assert to_env(np.zeros(2)).tolist() == [3, -5]
    assert to_env(np.array([-1, 0.5])).tolist() == [2, -2.5]
    train(script, env_kwargs={"actions": "asymmetric"})
    stored = load_buffer()["action"].numpy()
    received = envs.CREATED[0].received
    assert np.abs(stored).max() <= 1
    assert stored[:10].min() < -0.5 < 0.5 < stored[:10].max()  # the warm-up spans the range
    np.testing.assert_allclose(received, [3, -5] + stored * [1, 5], atol=1e-6)


@control_scripts
@pytest.mark.parametrize("name", ["pinned", "matrix", "scalar"])
def test_unusual_boxes_receive_valid_actions(script, name):
    train(script, env_kwargs={"actions": name})
    received = [action for env in envs.CREATED for action in env.received]
    assert len(received) > 30
    assert all(isinstance(action, np.ndarray) for action in received)
    assert all(map(envs.ACTION_SPACES[name].contains, received))


@control_scripts
@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("discrete", [0, 1, 0, 0]),
        ("dict", [1, 9, 0, 1, 0]),
        ("tuple", [0, 1, 0, 0, 1]),
        ("image", [1, 1, 1, 1]),
    ],
)
def test_observations_become_flat_in_one_order(script, name, first):
    args = build_args(script, env_kwargs={"observations": name})
    env = script.EpisodeRecorder(script.make_env(args))
    env.reset(seed=0)
    initial_obs = env.observations[-1].tolist()
    env.step(np.zeros(2))
    assert env.observations[-1].tolist() == first
    train(script, env_kwargs={"observations": name})
    resume(script, total_timesteps=33)
    if script.ALGORITHM != "girm":  # which keeps only its unfinished rollout
        assert load_buffer()["obs"][[0, 30]].tolist() == [initial_obs] * 2


@control_scripts
def test_keywords_reach_every_env_with_their_types(script):
    keywords = {"gravity": 9.5, "windy": False, "goal": [1, 2]}
    train(script, env_kwargs=keywords, capture_video=True)
    resume(script, total_timesteps=33)
    assert {env.render_mode for env in envs.CREATED} == {None, "rgb_array"}
    assert {json.dumps(env.extra, sort_keys=True) for env in envs.CREATED} == {
        json.dumps(keywords, sort_keys=True)
    }


@control_scripts
def test_an_env_from_the_working_directory(script):
    Path("myenv.py").write_text(
        "import envs, gymnasium\ngymnasium.register('ns/Toy-v0', envs.Line)"
    )
    run_python(script.__file__, *build_argv(script, env_id="myenv:ns/Toy-v0")).check_returncode()
    (directory,) = Path("runs").iterdir()
    assert directory.name.startswith("myenv-ns-Toy-v0__")
    run_python(
        script.__file__, "--resume", directory, get_budget_flag(script), "4e1"
    ).check_returncode()
    assert json.loads((directory / "result.json").read_text())["step"] == 40
