"""`load_policy`: a run's policy as a module, its export, and `--init-policy`'s copy of it."""

import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

from helpers import ROOT, run_python
from onefile_rl import load_policy
from onefile_rl.experts import InputError, init_actor_from_policy, load_expert

STORED_RUNS = ROOT / "tests" / "stored" / "format-1"
SCRIPT_NAMES = ["sac", "ddpg", "diayn", "bc_dagger", "girm"]


def save_policy(network, obs_dim, **entries):
    """Write a policy.pt for the actions Box([2, -10], [4, 0]), unless `entries` say otherwise."""
    contents = {
        "format_version": 1,
        "algorithm": "sac",
        "env_id": "Toy-v0",
        "obs_mean": torch.zeros(obs_dim),
        "obs_std": torch.ones(obs_dim),
        "obs_clip": math.inf,
        "context": torch.zeros(0),
        "layers": [(type(layer).__name__, dict(layer.state_dict())) for layer in network],
        "output": "tanh",
        "action_low": torch.tensor([2.0, -10]),
        "action_high": torch.tensor([4.0, 0]),
    }
    torch.save(contents | entries, "policy.pt")
    return "policy.pt"


def build_linear(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return layer


def build_image_policy():
    layers = [nn.Conv2d(3, 4, 4, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 2 * 3, 5)]
    image = ("Image", {"shape": torch.tensor([6, 8, 3]), "axes": torch.tensor([2, 0, 1])})
    stored_layers = [image, *((type(x).__name__, dict(x.state_dict())) for x in layers)]
    entries = {"output": "argmax", "action_start": 2, "obs_std": torch.full((1,), 20.0)}
    save_policy([], 1, layers=stored_layers, **entries)
    return load_policy("policy.pt"), nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("output", "expected"),
    [("clip", [[3.5, -10]]), ("tanh", [[3 + math.tanh(0.5), -5 + 5 * math.tanh(-2)]])],
)
def test_actions_match_a_hand_computation(output, expected):
    statistics = {"obs_mean": torch.tensor([10.0, 0]), "obs_std": torch.tensor([4.0, 1])}
    network = [build_linear([[1, 0], [0, 1], [9, 9], [9, 9]])]
    policy = load_policy(save_policy(network, 2, output=output, obs_clip=2.0, **statistics))
    action = policy(torch.tensor([[12, -7]], dtype=torch.float64))
    torch.testing.assert_close(action, torch.tensor(expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_actions_have_the_shape_dtype_and_bounds_of_the_env(dtype, shape):
    low = torch.full(shape, -0.3, dtype=dtype)
    high = torch.full(shape, 0.7, dtype=dtype)
    network = [nn.Linear(4, 2 * low.numel())]
    policy = load_policy(save_policy(network, 4, action_low=low, action_high=high))
    actions = policy(100 * torch.randn(50, 2, 2))
    assert (actions.shape, actions.dtype) == ((50, *shape), dtype)
    space = spaces.Box(low.numpy(), high.numpy(), shape, low.numpy().dtype)
    assert all(space.contains(np.asarray(action)) for action in actions.numpy())
    assert space.contains(policy.act(np.zeros(4)))


def test_float64_statistics_keep_small_differences_between_large_observations():
    mean = torch.tensor([1.7e9], dtype=torch.float64)
    policy = load_policy(save_policy([build_linear([[1], [0]])], 1, obs_mean=mean, output="clip"))
    assert policy(mean[None] + 0.25).tolist() == [[3.25, -5]]


def test_skill_selects_the_context():
    network = [build_linear([[0, -1, 0, 1], [0, 0, 0, 0]])]
    path = save_policy(network, 1, context=torch.tensor([0.0, 0, 1]), output="clip")
    actions = [load_policy(path, skill).act(np.zeros(1))[0] for skill in (None, 0, 1, 2)]
    assert actions == [4, 2, 3, 4]
    with pytest.raises(InputError, match="skill must be from 0 to 2, not 3"):
        load_policy(path, skill=3)
    with pytest.raises(InputError, match="only a diayn policy has skills"):
        load_policy(STORED_RUNS / "sac", skill=0)


def test_layers_act_in_eval_mode():
    network = nn.Sequential(
        nn.Linear(3, 8),
        nn.BatchNorm1d(8),
        nn.Dropout(),
        nn.LayerNorm(8),
        nn.SiLU(),
        nn.Linear(8, 2),
    )
    obs = torch.randn(16, 3) + 5
    network(obs)
    expected = torch.tensor([3, -5]) + torch.tensor([1, 5]) * network.eval()(obs).tanh()
    torch.testing.assert_close(load_policy(save_policy(network, 3))(obs), expected)


def test_a_layer_with_unstored_arguments_is_rejected():
    with pytest.raises(InputError, match="its LeakyReLU layer cannot be rebuilt"):
        load_policy(save_policy([nn.Linear(3, 2), nn.LeakyReLU(0.2)], 3))


def test_an_image_policy_takes_raw_images():
    policy, network = build_image_policy()
    images = torch.randint(256, (40, 6, 8, 3), dtype=torch.uint8)
    expected = network(images.permute(0, 3, 1, 2) / 20).argmax(1) + 2
    assert torch.equal(policy(images), expected)
    with pytest.raises(InputError, match=r"images of \(6, 8, 3\), not \(3, 6, 8\)"):
        policy.check_spaces(spaces.Box(0, 255, (3, 6, 8), np.uint8), spaces.Discrete(5, start=2))


def test_structured_observations_are_flattened_as_gymnasium_does():
    parts = [
        ("position", spaces.Box(-1, 1, (2, 2))),
        ("mode", spaces.Discrete(3, start=1)),
        ("pair", spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])),
    ]
    space = spaces.Dict(parts, seed=0)
    samples = [space.sample() for _ in range(8)]
    batch = gym.vector.utils.concatenate(
        space, samples, gym.vector.utils.create_empty_array(space, 8)
    )
    flat_batch = torch.tensor(np.array([spaces.flatten(space, sample) for sample in samples]))
    path = save_policy([nn.Linear(14, 2)], 14)
    expected = load_policy(path)(flat_batch)
    assert torch.equal(load_policy(path, observation_space=space)(batch), expected)
    with pytest.raises(ValueError, match="give load_policy the observation_space"):
        load_policy(path)(batch)


def test_a_toy_text_policy_takes_raw_states():
    path = save_policy(
        [nn.Linear(16, 4)], 16, env_id="FrozenLake-v1", output="argmax", action_start=0
    )
    policy = load_policy(path)
    assert torch.equal(policy(torch.arange(16)), policy(torch.eye(16)))


def test_an_unbatched_observation_is_rejected():
    with pytest.raises(ValueError, match="add a batch axis"):
        load_policy(STORED_RUNS / "sac")(torch.zeros(3))


def test_a_policy_for_another_task_is_not_an_expert():
    bounds = {"action_low": -torch.ones(6), "action_high": torch.ones(6)}
    path = save_policy([nn.Linear(17, 6)], 17, env_id="Walker2d-v4", **bounds)
    load_expert(path, gym.make("Walker2d-v5"))
    with pytest.raises(InputError, match="made for Walker2d-v4, which is not HalfCheetah-v5"):
        load_expert(path, gym.make("HalfCheetah-v5"))


def test_importing_the_package_does_not_import_torch():
    process = run_python("-c", "import sys, onefile_rl; assert 'torch' not in sys.modules")
    assert process.returncode == 0, process.stderr


# Export


def make_export_case(name):
    if name == "image":
        policy, _ = build_image_policy()
        return policy, torch.randint(256, (7, 6, 8, 3), dtype=torch.uint8)
    return load_policy(STORED_RUNS / name), torch.randn(7, 3)


@pytest.mark.parametrize("name", [*SCRIPT_NAMES, "image"])
def test_torch_export_takes_any_batch_size(name):
    policy, obs = make_export_case(name)
    program = torch.export.export(
        policy, (obs[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    torch.testing.assert_close(program.module()(obs), policy(obs))


@pytest.mark.parametrize("name", ["diayn", "ddpg", "image"])
def test_onnx_export_runs_in_onnxruntime(name):
    policy, obs = make_export_case(name)
    torch.onnx.export(policy, (obs[:2],), "policy.onnx", dynamic_shapes=[{0: "batch"}])
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"obs": obs.numpy()})
    torch.testing.assert_close(torch.from_numpy(actions), policy(obs))


# --init-policy


def build_actor(*hidden_sizes):
    actor = nn.Sequential()
    for in_dim, out_dim in zip((3, *hidden_sizes), hidden_sizes, strict=False):
        actor.extend([nn.Linear(in_dim, out_dim), nn.ReLU()])
    return actor.append(nn.Linear(hidden_sizes[-1], 2))


@pytest.mark.parametrize("name", ["sac", "diayn"])
@pytest.mark.parametrize("extra_width", [0, 5])
def test_an_initialized_actor_acts_as_the_policy(name, extra_width):
    path = STORED_RUNS / name
    policy = load_policy(path)
    hidden_sizes = [layer.out_features for layer in policy.layers[:-1:2]]
    actor = build_actor(*(size + extra_width for size in hidden_sizes))
    statistics = init_actor_from_policy(path, actor, gym.make("Pendulum-v1"), policy.obs_clip)
    obs = torch.randn(9, 3)
    inputs = ((obs - statistics.mean) / statistics.std).clamp(-policy.obs_clip, policy.obs_clip)
    torch.testing.assert_close(2 * actor(inputs)[:, :1].tanh(), policy(obs))


@pytest.mark.parametrize(
    ("name", "hidden_sizes", "env_id", "obs_clip", "message"),
    [
        ("ddpg", (64,), "Pendulum-v1", None, "expected a continuous sac or diayn policy"),
        ("sac", (1,), "Pendulum-v1", None, "--hidden-sizes must be .* or wider"),
        ("sac", (64, 64, 64), "Pendulum-v1", None, "--hidden-sizes must be .* or wider"),
        ("sac", (64,), "MountainCarContinuous-v0", None, "3 observation values, not 2"),
        ("sac", (64,), "Pendulum-v1", 3.0, "another --normalize-obs"),
    ],
)
def test_a_policy_that_the_actor_cannot_hold_is_rejected(
    name, hidden_sizes, env_id, obs_clip, message
):
    path = STORED_RUNS / name
    obs_clip = obs_clip or load_policy(path).obs_clip
    with pytest.raises(InputError, match=message):
        init_actor_from_policy(path, build_actor(*hidden_sizes), gym.make(env_id), obs_clip)
