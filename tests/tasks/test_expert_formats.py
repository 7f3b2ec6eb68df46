"""Every format of `--expert` but this project's own, which test_load_policy.py covers."""

import base64
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from helpers import ROOT, UnpicklingSentinel
from onefile_rl.cs285_experts import adapt_expert
from onefile_rl.experts import InputError, load_expert, record_demonstrations
from onefile_rl.experts.cs285 import read_cs285_policy

STORED_RUNS = ROOT / "tests" / "stored" / "format-1"
VECTOR_SPACE = spaces.Box(-np.inf, np.inf, (2,), np.float64)
DICT_SPACE = spaces.Dict(position=VECTOR_SPACE, mode=spaces.Discrete(3))
ACTION_SPACE = spaces.Box(np.float32([2, -10]), np.float32([4, 0]))


class RandomEnv(gym.Env):
    """Episodes of 4 steps with a reward of 1 each. Float observations are near 100."""

    def __init__(self, observation_space=VECTOR_SPACE, action_space=ACTION_SPACE):
        self.observation_space = observation_space
        self.action_space = action_space

    def sample_obs(self):
        obs = self.observation_space.sample()
        if isinstance(obs, dict):
            return obs | {"position": obs["position"] + 100}
        return obs + 100 if obs.dtype.kind == "f" else obs

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        self.step_count = 0
        return self.sample_obs(), {}

    def step(self, action):
        self.step_count += 1
        return self.sample_obs(), 1.0, self.step_count == 4, False, {}


def assert_same_actions(expert, predict_action, env):
    env.reset(seed=1)
    for _ in range(10):
        obs = env.sample_obs()
        action = expert(spaces.flatten(env.observation_space, obs))
        assert env.action_space.contains(action)
        np.testing.assert_allclose(action, predict_action(obs), atol=1e-5)


@pytest.fixture
def write_module(monkeypatch, tmp_path, request):
    """Write a module under a name that no other test has imported."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        name = f"expert_{abs(hash(request.node.nodeid))}"
        Path(f"{name}.py").write_text(source)
        return name

    return write


# Functions


def test_a_function_gets_observations_in_the_form_of_the_env(write_module):
    module = write_module("def act(obs):\n    return [obs['mode'] + 2, -obs['position'][1]]")
    flat_obs = spaces.flatten(DICT_SPACE, {"position": np.array([0, 30.0]), "mode": 1})
    for source in (f"{module}:act", f"{module}.py:act"):
        action = load_expert(source, RandomEnv(DICT_SPACE))(flat_obs)
        assert action.tolist() == [3, -10]
        assert action.dtype == np.float32


@pytest.mark.parametrize(
    ("source", "error_type"),
    [
        ("def act(obs):\n    return {}['missing']", KeyError),
        ("import missing_dependency", ModuleNotFoundError),
        ("[].missing_attribute", AttributeError),
    ],
)
def test_an_exception_in_a_function_is_not_wrapped(write_module, source, error_type):
    with pytest.raises(error_type, match="missing"):
        load_expert(f"{write_module(source)}:act", RandomEnv())(np.zeros(2))


@pytest.mark.parametrize(
    ("expression", "message"),
    [("[1, 2, 3]", r"shape \(N, 2\)"), ("[1, float('nan')]", "finite"), ("None", "numeric")],
)
def test_an_invalid_action_is_named(write_module, expression, message):
    module = write_module(f"def act(obs):\n    return {expression}")
    with pytest.raises(InputError, match=message):
        load_expert(f"{module}:act", RandomEnv())(np.zeros(2))


def test_recorded_demonstrations_hold_every_transition(write_module):
    env = RandomEnv()
    expert = load_expert(write_module("def act(obs):\n    return [4, -5]") + ":act", env)
    demos = record_demonstrations(expert, env, seeds=[1, 2])
    assert demos.returns == [4, 4]
    assert demos.action.tolist() == [[1, 0]] * 8
    first_obs, _ = env.reset(seed=2)
    transitions = demos.get_transitions()
    assert transitions.obs[4].tolist() == first_obs.tolist()
    assert transitions.next_obs[4:].tolist() == [env.sample_obs().tolist() for _ in range(4)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("none.pt", "No such file"),
        ("runs/none", "expected shipped, a run directory"),
        ("nowhere:act", "No module named 'nowhere'"),
        ("math:nothing", "has no attribute 'nothing'"),
        ("math:pi", "not callable"),
        ("swing-up", "is for Pendulum-v1"),
        (STORED_RUNS / "sac", "made for Pendulum-v1 with 3 observation values, not 2"),
        (STORED_RUNS / "sac" / "checkpoint.pt", "expected a format 1 policy.pt"),
        (STORED_RUNS / "mapo", "from any script but mapo"),
    ],
)
def test_invalid_sources_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        load_expert(source, RandomEnv())


def test_no_code_from_a_file_is_run():
    Path("expert.pkl").write_bytes(pickle.dumps({"nonlin_type": UnpicklingSentinel()}))
    torch.save({"layers": UnpicklingSentinel()}, "expert.pt")
    for source, message in (("expert.pkl", "found posix.mkdir"), ("expert.pt", "pickled module")):
        with pytest.raises(InputError, match=message):
            load_expert(source, RandomEnv())
    assert not Path("ran").exists()


def test_only_damaged_files_are_called_empty_or_truncated():
    torch.save(torch.nn.Linear(2, 2), "module.pt")
    torch.save(torch.nn.Linear(2, 2).state_dict(), "weights.pt")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("parameters", "")
    Path("empty.zip").touch()
    Path("partial.pt").write_bytes(Path("weights.pt").read_bytes()[:500])
    for source, message in (
        ("module.pt", "a pickled module or TorchScript"),
        ("weights.pt", r"found the entries \['weight', 'bias'\]"),
        ("other.zip", r"found \['parameters'\]"),
        ("empty.zip", "the file is empty"),
        ("partial.pt", "the file is truncated"),
    ):
        with pytest.raises(InputError, match=message):
            load_expert(source, RandomEnv())


# CS285


def write_cs285_expert(mean, std, first_weight):
    def build_affine_layer(weight, bias):
        return {"AffineLayer": {"W": np.array(weight), "b": np.array([bias])}}

    moments = {
        "mean_1_D": mean[None],
        "meansq_1_D": (mean**2 + std**2)[None],
        "count": np.float64(9),
    }
    hidden = {
        "layer_2": build_affine_layer([[3.0]], [0.0]),
        "layer_0": build_affine_layer(first_weight, [0.5]),
    }
    network = {
        "obsnorm": {"Standardizer": moments},
        "hidden": {"FeedforwardNet": hidden},
        "out": build_affine_layer([[1.0, -2.0]], [0.0, 0.1]),
    }
    contents = {"nonlin_type": "tanh", "GaussianPolicy": network}
    Path("expert.pkl").write_bytes(pickle.dumps(contents, protocol=2))


def test_a_cs285_expert_matches_a_hand_computation():
    write_cs285_expert(np.array([1.0]), np.array([2.0]), [[-0.25]])
    hidden = np.tanh(3 * np.tanh(-0.25 * (4 - 1) / 2 + 0.5))
    env = RandomEnv(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (2,)))
    action = load_expert("expert.pkl", env)(np.array([4.0]))
    assert action.tolist() == pytest.approx([hidden, 0.1 - 2 * hidden], abs=1e-5)


def test_an_adapted_expert_sees_zeros_for_missing_inputs_and_ignores_its_constants():
    rng = np.random.default_rng(0)
    mean, obs = rng.normal(size=(2, 111))
    write_cs285_expert(mean, np.arange(111) != 5, rng.normal(0, 0.02, (111, 1)))
    adapt_expert(Path("expert.pkl"), "Ant-v5", Path("adapted.pkl"))
    action = read_cs285_policy(Path("adapted.pkl")).act(np.delete(obs, range(27, 33)))
    obs[27:33] = 0
    obs[5] = mean[5]
    np.testing.assert_allclose(action, read_cs285_policy(Path("expert.pkl")).act(obs), atol=1e-5)


# Stable-Baselines3


def build_model(name, env, policy="MlpPolicy", policy_kwargs=None, **kwargs):
    if name in ("PPO", "A2C"):
        kwargs |= {"n_steps": 8} | ({"batch_size": 8} if name == "PPO" else {})
    else:
        kwargs |= {"buffer_size": 50, "learning_starts": 50}
    policy_kwargs = {"net_arch": [8]} | (policy_kwargs or {})
    return getattr(sb3, name)(policy, env, policy_kwargs=policy_kwargs, seed=0, **kwargs)


@pytest.mark.parametrize(
    ("name", "env", "kwargs"),
    [
        ("SAC", RandomEnv(), {}),
        ("SAC", RandomEnv(), {"use_sde": True}),
        ("DDPG", RandomEnv(), {}),
        ("PPO", RandomEnv(action_space=spaces.Box(-1, 1, (2,))), {"use_sde": True}),
        ("PPO", RandomEnv(), {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("PPO", RandomEnv(action_space=spaces.Discrete(3)), {}),
        ("PPO", RandomEnv(DICT_SPACE), {"policy": "MultiInputPolicy"}),
        ("PPO", RandomEnv(spaces.Box(0, 255, (36, 40, 3), np.uint8)), {"policy": "CnnPolicy"}),
        (
            "A2C",
            RandomEnv(action_space=spaces.Box(-1, 1, (2,))),
            {"policy_kwargs": {"activation_fn": torch.nn.ELU}},
        ),
        ("DQN", RandomEnv(action_space=spaces.Discrete(3)), {}),
    ],
)
def test_a_zip_acts_as_its_model_and_runs_none_of_its_pickles(name, env, kwargs):
    model = build_model(name, env, **kwargs)
    model.save("clean.zip")
    sentinel = base64.b64encode(pickle.dumps(UnpicklingSentinel())).decode()
    with zipfile.ZipFile("clean.zip") as clean, zipfile.ZipFile("model.zip", "w") as modified:
        data = json.loads(clean.read("data"))
        for entry in data.values():
            if isinstance(entry, dict) and ":serialized:" in entry:
                entry[":serialized:"] = sentinel
        modified.writestr("data", json.dumps(data))
        modified.writestr("policy.pth", clean.read("policy.pth"))
    rng_state = torch.get_rng_state()
    expert = load_expert("model", env)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_same_actions(expert, lambda obs: model.predict(obs, deterministic=True)[0], env)
    assert not Path("ran").exists()


class CustomActivation(torch.nn.ReLU):
    pass


def test_a_zip_that_needs_custom_code_is_rejected():
    build_model("PPO", RandomEnv(), policy_kwargs={"activation_fn": CustomActivation}).save("a")
    with pytest.raises(InputError, match=r"activation_fn is pickled code, .* module:function"):
        load_expert("a.zip", RandomEnv())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (RandomEnv(spaces.Box(-1, 1, (3,))), r"observation_space has shape \(2,\)"),
        (RandomEnv(action_space=spaces.Discrete(2)), "action_space is a Box"),
        (RandomEnv(action_space=spaces.Box(-1, 1, (2,))), "actions' low bound is"),
    ],
)
def test_a_zip_for_other_spaces_is_rejected(env, message):
    build_model("PPO", RandomEnv()).save("model")
    with pytest.raises(InputError, match=message):
        load_expert("model.zip", env)


def save_normalized_model(name, env, zip_path, statistics_path, **kwargs):
    """Return the function that the saved model and statistics compute together."""
    vec_env = VecNormalize(DummyVecEnv([lambda: env]), **kwargs)
    is_dict = isinstance(env.observation_space, spaces.Dict)
    model = build_model(name, vec_env, "MultiInputPolicy" if is_dict else "MlpPolicy").learn(8)
    model.save(zip_path)
    Path(statistics_path).parent.mkdir(exist_ok=True)
    vec_env.save(statistics_path)
    return lambda obs: model.predict(vec_env.normalize_obs(obs), deterministic=True)[0]


@pytest.mark.parametrize(
    ("name", "zip_path", "statistics_path", "observation_space", "kwargs"),
    [
        ("PPO", "Toy-v0.zip", "Toy-v0/vecnormalize.pkl", VECTOR_SPACE, {}),
        ("PPO", "ppo.zip", "vec_normalize.pkl", VECTOR_SPACE, {"clip_obs": 0.5}),
        ("PPO", "ppo.zip", "env_stats.pkl", DICT_SPACE, {"norm_obs_keys": ["position"]}),
        ("SAC", "sac.zip", "vecnormalize.pkl", VECTOR_SPACE, {}),
        ("SAC", "sac.zip", "vecnormalize.pkl", spaces.Box(-np.inf, np.inf, (2,)), {}),
        ("A2C", "a2c.zip", "vecnormalize.pkl", VECTOR_SPACE, {"norm_obs": False}),
    ],
)
def test_vec_normalize_statistics_are_applied(
    name, zip_path, statistics_path, observation_space, kwargs
):
    env = RandomEnv(observation_space, spaces.Box(-1, 1, (2,)))
    predict_action = save_normalized_model(name, env, zip_path, statistics_path, **kwargs)
    assert_same_actions(load_expert(zip_path, env), predict_action, env)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_zip_without_its_statistics_is_rejected(name):
    env = RandomEnv()
    save_normalized_model(name, env, "model_8_steps.zip", "elsewhere/vecnormalize.pkl")
    save_normalized_model(name, env, "model_16_steps.zip", "model_vecnormalize_16_steps.pkl")
    load_expert("model_16_steps.zip", env)
    with pytest.raises(InputError, match="trained under VecNormalize, and the statistics are miss"):
        load_expert("model_8_steps.zip", env)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_statistics_of_another_model_are_not_applied(name):
    env = RandomEnv(action_space=spaces.Box(-1, 1, (2,)))
    save_normalized_model("PPO", env, "normalized.zip", "vecnormalize.pkl")
    model = build_model(name, env).learn(8)
    model.save("plain.zip")
    expert = load_expert("plain.zip", env)
    assert_same_actions(expert, lambda obs: model.predict(obs, deterministic=True)[0], env)


def test_no_code_from_the_statistics_is_run():
    env = RandomEnv(action_space=spaces.Box(-1, 1, (2,)))
    predict_action = save_normalized_model("PPO", env, "model.zip", "vecnormalize.pkl")
    vec_env = VecNormalize.load("vecnormalize.pkl", DummyVecEnv([lambda: env]))
    vec_env.extra = UnpicklingSentinel()
    vec_env.save("vecnormalize.pkl")
    assert_same_actions(load_expert("model.zip", env), predict_action, env)
    assert not Path("ran").exists()
