"""Every format of demonstrations, with its usual variations, whole and damaged."""

import json
import os
import pickle
import tracemalloc
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st

from helpers import UnpicklingSentinel
from onefile_rl.datasets import InputError, load_demonstrations

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

OBS_SPACE = spaces.Box(-99, 99, (1,))
ACTION_SPACE = spaces.Box(np.float32([2, -10]), np.float32([4, 0]))
DICT_SPACE = spaces.Dict([("goal", OBS_SPACE), ("position", OBS_SPACE)])
IMAGE_SPACE = spaces.Box(0, 255, (4, 5, 3), np.uint8)

# Three episodes of 2, 3 and 1 steps. Within an episode, the observation grows by 1 per step.
OBS = np.array([0.0, 1, 10, 11, 12, 20])[:, None]
ACTIONS = np.array([[2, -10], [3, -5], [4, 0], [6, -2.5], [3, -5], [3, -5]])
NORMALIZED_ACTIONS = [[-1, -1], [0, 0], [1, 1], [1, 0.5], [0, 0], [0, 0]]
REWARDS = np.arange(6.0)
EPISODES = (slice(0, 2), slice(2, 5), slice(5, 6))
IS_END = np.array([False, True, False, False, True, True])
UNMARKED = {"observations": OBS, "actions": ACTIONS, "rewards": REWARDS}
D4RL = UNMARKED | {"terminals": np.arange(6) == 1, "timeouts": (np.arange(6) >= 4)[:, None]}


def make_env(observation_space=OBS_SPACE, action_space=ACTION_SPACE, time_limit=None):
    env = gym.Env()
    env.observation_space = observation_space
    env.action_space = action_space
    env.spec = EnvSpec("Toy-v0", "toy:Toy", max_episode_steps=time_limit)
    return env


def load_arrays(arrays, env=None, episode_count=0):
    np.savez("arrays.npz", **arrays)
    return load_demonstrations("arrays.npz", env or make_env(), episode_count)


def get_episode_obs(episode):
    """An episode's observations with its final one."""
    return np.vstack([OBS[episode], OBS[episode][-1] + 1])


def build_counter_table(episode_lengths):
    obs = np.concatenate([np.arange(length, dtype=float) for length in episode_lengths])[:, None]
    return {
        "observations": obs,
        "actions": np.tile([3.0, -5], (len(obs), 1)),
        "rewards": np.ones(len(obs)),
    }


def assert_true_transitions(demos, expected_count):
    transitions = demos.get_transitions()
    assert (transitions.next_obs - transitions.obs).ravel().tolist() == [1] * expected_count


def write_npz():
    np.savez("demos.npz", infos=np.array([{}]), **D4RL)
    return "demos.npz"


def write_uppercase_npz():
    with open("DEMOS.NPZ", "wb") as file:
        np.savez_compressed(file, **{key.title(): rows for key, rows in D4RL.items()})
    return "DEMOS.NPZ"


def write_short_keys():
    np.savez("demos.npz", obs=OBS, acts=ACTIONS, rews=REWARDS, dones=IS_END, next_obs=OBS + 1)
    return "demos.npz"


def write_vec_env_rows():
    arrays = UNMARKED | {"done": IS_END}
    np.savez("demos.npz", **{key: rows[:, None] for key, rows in arrays.items()})
    return "demos.npz"


def write_padded_episodes(fill_value=0.0, **extra_arrays):
    def pad(rows):
        padded = np.full((3, 4, *rows.shape[1:]), fill_value)
        for index, episode in enumerate(EPISODES):
            padded[index, : len(rows[episode])] = rows[episode]
        return padded

    np.savez("demos.npz", **{key: pad(rows) for key, rows in UNMARKED.items()}, **extra_arrays)
    return "demos.npz"


def write_nan_padded_episodes():
    return write_padded_episodes(np.nan)


def write_episodes_with_lengths():
    return write_padded_episodes(7.0, lengths=[2, 3, 1])


def write_d4rl():
    with h5py.File("demos.hdf5", "w") as file:
        file.update(D4RL | {"infos/qpos": OBS, "camera1/depth": OBS})
    return "demos.hdf5"


def write_robomimic(env_name="Toy"):
    with h5py.File("demos.hdf5", "w") as file:
        for name, episode in zip(("demo_1", "demo_2", "demo_10"), EPISODES, strict=True):
            group = file.create_group(f"data/{name}")
            group["obs/position"] = OBS[episode]
            group["next_obs/position"] = OBS[episode] + 1
            group["states"] = np.zeros((len(OBS[episode]), 7))
            group["actions"] = ACTIONS[episode]
            group["rewards"] = REWARDS[episode]
            group["dones"] = np.ones(len(OBS[episode]))
        file["data"].attrs["env_args"] = json.dumps({"env_name": env_name})
        file["mask/train"] = [b"demo_1"]
    return "demos.hdf5"


def write_imitation_npz():
    obs = np.concatenate([get_episode_obs(episode) for episode in EPISODES])
    extra_arrays = {"terminal": [True] * 3, "infos": [{}] * 6}
    np.savez("rollouts.npz", obs=obs, acts=ACTIONS, rews=REWARDS, indices=[2, 5], **extra_arrays)
    return "rollouts.npz"


def write_imitation_directory():
    directory = Path("final.npz")
    directory.mkdir()
    rows = [
        {
            "obs": get_episode_obs(episode).tolist(),
            "acts": ACTIONS[episode].tolist(),
            "infos": ["{}"] * len(OBS[episode]),
            "terminal": True,
            "rews": REWARDS[episode].tolist(),
        }
        for episode in EPISODES
    ]
    shards = {"data-0.arrow": rows[:2], "data-1.arrow": rows[2:]}
    for name, shard in shards.items():
        table = pa.Table.from_pylist(shard)
        with pa.ipc.new_stream(str(directory / name), table.schema) as writer:
            writer.write_table(table)
    state = {"_data_files": [{"filename": name} for name in shards]}
    (directory / "state.json").write_text(json.dumps(state))
    return directory


def write_cs285(protocol=5):
    episodes = [
        {"observation": OBS[episode], "action": ACTIONS[episode], "reward": list(REWARDS[episode])}
        for episode in EPISODES
    ]
    Path("demos.pkl").write_bytes(pickle.dumps(episodes, protocol))
    return "demos.pkl"


def write_numpy_1_pickle():
    path = Path(write_cs285(protocol=2))
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    return path


def write_pickled_dict():
    Path("demos.pickle").write_bytes(pickle.dumps(D4RL))
    return "demos.pickle"


def write_pickled_lists():
    lists = {key: [rows[episode] for episode in EPISODES] for key, rows in UNMARKED.items()}
    Path("demos.pkl").write_bytes(pickle.dumps(lists | {"note": "three episodes"}))
    return "demos.pkl"


def write_minari(space=OBS_SPACE, convert_obs=np.float32, env_id=None):
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=convert_obs(get_episode_obs(episode)),
            actions=ACTIONS[episode],
            rewards=list(REWARDS[episode]),
            terminations=[False] * len(OBS[episode]),
            truncations=list(IS_END[episode]),
        )
        for episode in EPISODES
    ]
    minari.create_dataset_from_buffers(
        "toy/demos-v0", episodes, observation_space=space, action_space=ACTION_SPACE
    )
    if env_id:
        path = Path("minari/toy/demos-v0/data/metadata.json")
        spec = EnvSpec(env_id, "missing_module:Env").to_json()
        path.write_text(json.dumps(json.loads(path.read_text()) | {"env_spec": spec}))
    return "toy/demos-v0"


def write_minari_directory():
    return f"minari/{write_minari()}"


def write_minari_hdf5():
    return f"minari/{write_minari()}/data/main_data.hdf5"


@pytest.fixture(autouse=True)
def set_minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.mark.parametrize(
    ("write_file", "transition_count"),
    [
        (write_npz, 3),
        (write_uppercase_npz, 3),
        (write_short_keys, 6),
        (write_vec_env_rows, 3),
        (write_padded_episodes, 3),
        (write_nan_padded_episodes, 3),
        (write_episodes_with_lengths, 3),
        (write_d4rl, 3),
        (write_robomimic, 6),
        (write_imitation_npz, 6),
        (write_imitation_directory, 6),
        (write_cs285, 3),
        (write_numpy_1_pickle, 3),
        (write_pickled_dict, 3),
        (write_pickled_lists, 3),
        (write_minari, 6),
        (write_minari_directory, 6),
        (write_minari_hdf5, 6),
    ],
)
def test_every_format_gives_the_same_rows(write_file, transition_count):
    source = write_file()
    for episode_count, row_count, returns in ((2, 5, [1, 9]), (3, 6, [1, 9, 5]), (0, 6, [1, 9, 5])):
        demos = load_demonstrations(source, make_env(), episode_count)
        assert demos.obs.tolist() == OBS[:row_count].tolist()
        assert demos.action.tolist() == NORMALIZED_ACTIONS[:row_count]
        assert demos.returns == returns
        assert demos.obs.dtype == demos.action.dtype == np.float32
    assert_true_transitions(demos, transition_count)
    with pytest.raises(InputError, match="--demo-episodes is 4, but it has 3"):
        load_demonstrations(source, make_env(), 4)


# Episodes


@pytest.mark.parametrize(
    "markers",
    [
        *(
            {key: IS_END}
            for key in "terminals terminal terminated timeouts truncations truncated dones done "
            "Dones is_last episode_ends TimeLimit_truncated".split()
        ),
        {"terminations": np.arange(6) == 1, "truncations": np.arange(6) >= 4},
        {"dones": IS_END.astype(np.float32)},
        {"not_done": ~IS_END},
        {"episode_starts": np.roll(IS_END, 1)},
        {"episode_starts": [0, 2, 5]},
        {"is_first": np.roll(IS_END, 1)},
        {"episode_index": [7, 7, 3, 3, 3, 4]},
        {"episode_ends": [2, 5, 6]},
        {"episode_lengths": [2, 3, 1]},
        {"indices": [2, 5]},
        {"next_observations": OBS + 1, "terminals": np.arange(6) == 5},
    ],
    ids="+".join,
)
def test_episode_ends_under_every_name(markers):
    demos = load_arrays(UNMARKED | markers)
    assert demos.episode_ends.tolist() == [2, 5, 6]
    assert demos.returns == [1, 9, 5]
    assert len(load_arrays(UNMARKED | markers, episode_count=1).obs) == 2


@pytest.mark.parametrize("markers", [{}, {"terminals": np.zeros(6)}, {"unknown_name": IS_END}])
def test_demo_episodes_is_rejected_without_episode_markers(markers):
    assert load_arrays(UNMARKED | markers).returns == []
    with pytest.raises(InputError, match=r"--demo-episodes needs .* it marks no episodes"):
        load_arrays(UNMARKED | markers, episode_count=1)


def test_episodes_that_timed_out_unmarked_are_not_merged():
    table = build_counter_table([5, 5, 3]) | {"terminals": np.arange(13) == 12}
    assert load_arrays(table, make_env(time_limit=5)).returns == []
    with pytest.raises(InputError, match="it marks no timeouts, and has 13 rows"):
        load_arrays(table, make_env(time_limit=5), episode_count=1)


def test_an_unfinished_episode_has_no_return():
    demos = load_arrays(build_counter_table([3, 2]) | {"dones": np.arange(5) == 2})
    assert demos.episode_ends.tolist() == [3, 5]
    assert demos.returns == [3]


@pytest.mark.parametrize("has_next_obs", [False, True])
@pytest.mark.parametrize(
    ("terminals", "has_timeouts"),
    [([0, 0, 1, 1, 1], True), ([0, 0, 1, 1, 1], False), ([1, 1, 0, 1, 1], True)],
)
def test_repeated_terminals_are_one_episode(terminals, has_timeouts, has_next_obs):
    table = build_counter_table([5] * 4) | {"terminals": np.tile(terminals, 4)}
    if has_timeouts:
        table["timeouts"] = np.arange(20) % 5 == 4
    if has_next_obs:
        table["next_observations"] = table["observations"] + 1
    assert load_arrays(table).episode_ends.tolist() == [5, 10, 15, 20]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6))
def test_episodes_of_any_length_are_recovered_with_their_transitions(lengths):
    table = build_counter_table(lengths)
    ends = np.cumsum(lengths)
    table["terminals"] = np.isin(np.arange(sum(lengths)), ends - 1)
    table["next_observations"] = table["observations"] + 1
    demos = load_arrays(table)
    assert demos.episode_ends.tolist() == ends.tolist()
    assert_true_transitions(demos, sum(lengths))


def test_rows_that_are_all_terminal_are_episodes_of_one_step():
    assert load_arrays(UNMARKED | {"terminals": np.ones(6)}).returns == REWARDS.tolist()


def test_qlearning_layout_without_timeouts():
    table = build_counter_table([4, 4, 4, 5]) | {"terminals": np.arange(17) == 16}
    demos = load_arrays(table | {"next_observations": table["observations"] + 1})
    assert demos.returns == [4, 4, 4, 5]
    assert_true_transitions(demos, 17)


def test_a_reset_observation_is_not_a_next_observation():
    demos = load_arrays(
        UNMARKED | {"dones": IS_END, "next_obs": np.roll(OBS, -1), "timeouts": IS_END}
    )
    assert_true_transitions(demos, 3)


def test_shuffled_rows_keep_their_transitions_and_have_no_episodes():
    table = build_counter_table([10] * 5) | {"terminals": np.arange(50) % 10 == 9}
    table["next_observations"] = table["observations"] + 1
    order = np.random.default_rng(0).permutation(50)
    table = {key: rows[order] for key, rows in table.items()}
    demos = load_arrays(table)
    assert demos.returns == []
    assert_true_transitions(demos, 50)
    with pytest.raises(InputError, match="its rows are shuffled"):
        load_arrays(table, episode_count=1)


@pytest.mark.parametrize(
    ("action_space", "action_shape"),
    [
        (spaces.Discrete(5), (3, 5)),
        (spaces.Box(-1, 1, (1,)), (3, 5)),
        (spaces.Box(-1, 1, (2,)), (3, 5, 2)),
    ],
)
def test_episode_axis_with_final_observations(action_space, action_shape):
    obs = np.tile(np.arange(6.0)[:, None], (3, 1, 1))
    arrays = {"obs": obs, "acts": np.ones(action_shape)}
    demos = load_arrays(arrays, make_env(action_space=action_space))
    assert demos.episode_ends.tolist() == [5, 10, 15]
    assert_true_transitions(demos, 15)


# Observations


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_images_load_with_channels_first_or_last(axes):
    images = np.random.default_rng(0).integers(256, size=(6, 4, 5, 3), dtype=np.uint8)
    demos = load_arrays(UNMARKED | {"observations": images.transpose(axes)}, make_env(IMAGE_SPACE))
    assert demos.obs.dtype == np.uint8
    assert np.array_equal(demos.obs, images.reshape(6, -1))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((6, 5, 4, 3), np.uint8), r"shape \(N, 4, 5, 3\), found \(6, 5, 4, 3\)"),
        (np.full((6, 4, 5, 3), 0.5), "integers from 0 to 255, found float64"),
    ],
)
def test_images_of_another_layout_or_scale_are_rejected(images, message):
    with pytest.raises(InputError, match=message):
        load_arrays(UNMARKED | {"observations": images}, make_env(IMAGE_SPACE))


def test_dict_observations_follow_the_key_order_of_the_env():
    file_space = spaces.Dict([("position", OBS_SPACE), ("goal", OBS_SPACE)])
    source = write_minari(file_space, lambda obs: {"position": obs, "goal": 0 * obs + 50})
    expected = np.hstack([0 * OBS + 50, OBS]).tolist()
    assert load_demonstrations(source, make_env(DICT_SPACE)).obs.tolist() == expected
    flattened_env = gym.wrappers.FlattenObservation(make_env(DICT_SPACE))
    assert load_demonstrations(source, flattened_env).obs.tolist() == expected

    arrays = {"obs/position": OBS, "obs/goal": 0 * OBS + 50, "acts": ACTIONS}
    assert load_arrays(arrays, make_env(DICT_SPACE)).obs.tolist() == expected

    steps = [{"position": row, "goal": [50.0]} for row in OBS]
    Path("steps.pkl").write_bytes(pickle.dumps({"obs": steps, "acts": ACTIONS}))
    assert load_demonstrations("steps.pkl", make_env(DICT_SPACE)).obs.tolist() == expected


def test_dict_observations_that_do_not_match_the_env_are_named():
    arrays = {"obs/position": OBS, "obs/speed": OBS, "acts": ACTIONS}
    with pytest.raises(InputError, match=r"parts \['goal', 'position'\], found \['position', 'sp"):
        load_arrays(arrays, make_env(DICT_SPACE))
    with pytest.raises(InputError, match=r"in one array, found the parts \['position', 'speed'\]"):
        load_arrays(arrays, make_env(spaces.Box(-99, 99, (2,))))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=-1),
        spaces.MultiDiscrete([3, 2], start=[1, 0]),
        spaces.MultiBinary(3),
        spaces.Tuple([spaces.Discrete(5), spaces.Discrete(2)]),
    ],
)
def test_discrete_observations_load_raw_or_flattened(space):
    space.seed(0)
    samples = [space.sample() for _ in range(6)]
    expected = [spaces.flatten(space, sample).tolist() for sample in samples]
    for obs in (samples, expected):
        assert (
            load_arrays(UNMARKED | {"observations": obs}, make_env(space)).obs.tolist() == expected
        )


def test_minari_multidiscrete_observations_are_one_hot():
    space = spaces.MultiDiscrete([22, 2])
    source = write_minari(space, lambda obs: np.hstack([obs, obs % 2]).astype(int))
    expected = [spaces.flatten(space, [n, n % 2]).tolist() for n in OBS.astype(int).ravel()]
    assert load_demonstrations(source, make_env(space)).obs.tolist() == expected


def test_float64_observations_keep_their_precision():
    env = make_env(spaces.Box(-np.inf, np.inf, (1,), np.float64))
    demos = load_arrays(UNMARKED | {"observations": OBS + 1.7e9}, env)
    assert (demos.obs - 1.7e9).tolist() == OBS.tolist()
    with pytest.raises(InputError, match=r"rounds feature 0, near 1.7e\+09, to multiples of 128"):
        load_arrays(UNMARKED | {"observations": np.float32(OBS + 1.7e9)}, env)


# Actions


@pytest.mark.parametrize("actions", [[3, 1, 2, 2, 1, 1], np.eye(3)[[2, 0, 1, 1, 0, 0]]])
def test_discrete_actions_are_indices_from_0(actions):
    env = make_env(action_space=spaces.Discrete(3, start=1))
    assert load_arrays(UNMARKED | {"actions": actions}, env).action.tolist() == [2, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("scale", "bounds"),
    [
        (100, (-1, 1)),
        (180 / np.pi, (-1, 1)),
        ([1, 100], (-1, 1)),
        (1, (0, 100)),
        (1, (2, 4)),
        (1, (-0.4, 0.4)),
    ],
)
def test_actions_in_other_units_are_rejected(scale, bounds):
    actions = np.random.default_rng(0).uniform(-1, 1, (500, 2)) * scale
    env = make_env(action_space=spaces.Box(*bounds, (2,)))
    with pytest.raises(InputError, match="its actions are in other units"):
        load_arrays({"observations": np.zeros((500, 1)), "actions": actions}, env)


def test_unclipped_expert_outputs_are_clipped():
    actions = np.random.default_rng(0).normal(0, 1.4, (2000, 2))
    assert (abs(actions) > 1).mean() > 0.44
    env = make_env(action_space=spaces.Box(-1, 1, (2,)))
    demos = load_arrays({"observations": np.zeros((2000, 1)), "actions": actions}, env)
    np.testing.assert_allclose(demos.action, actions.clip(-1, 1), atol=1e-6)


# The env that a file names


@pytest.mark.parametrize(
    ("stored_id", "env_id", "is_accepted"),
    [
        ("Walker2d-v5", "HalfCheetah-v5", False),
        ("Humanoid-v5", "HumanoidStandup-v5", False),
        ("Lift-v0", "Stack-v0", False),
        ("Walker2d-v3", "Walker2d-v5", True),
        ("LunarLanderContinuous-v3", "LunarLander-v3", True),
        ("Hopper-v5", "lab/SparseHopper-v0", True),
    ],
)
def test_another_task_is_rejected_and_another_version_is_not(stored_id, env_id, is_accepted):
    env = make_env()
    env.spec = EnvSpec(env_id, "toy:Toy")
    for source in (write_minari(env_id=stored_id), write_robomimic(stored_id)):
        if is_accepted:
            assert len(load_demonstrations(source, env).obs) == 6
        else:
            with pytest.raises(InputError, match=f"made for {stored_id}, which is not {env_id}"):
                load_demonstrations(source, env)


# Invalid files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((6, 4))}, r"observations of shape \(N, 1\), found \(6, 4\)"),
        ({"actions": np.zeros((6, 3))}, r"actions of shape \(N, 2\), found \(6, 3\)"),
        ({"observations": np.zeros((7, 1))}, "one observation per action, found 7 for 6"),
        ({"observations": np.zeros((4, 1))}, "one observation per action, found 4 for 6"),
        ({"next_observations": np.zeros((5, 1))}, "6 next_observations, found 5"),
        ({"rewards": np.zeros(7)}, "6 rewards, one per action, not 7"),
        ({"terminals": np.arange(6)}, "terminals to be 0 or 1"),
        ({"episode_lengths": [2, 2]}, "episode_lengths to divide 6 rows"),
        ({"observations": np.zeros((0, 1))}, r"observations of shape \(N, 1\), found \(0, 1\)"),
        ({"observations": np.where(OBS == 12, np.nan, OBS)}, "finite observations, .* row 4"),
        ({"observations": OBS.astype(str)}, "numeric observations"),
        ({"actions": ACTIONS + np.inf}, "finite actions"),
        ({"action": ACTIONS}, "one entry for the actions"),
        ({"actions": None}, "an entry named 'actions', found .'observations', 'rewards'"),
    ],
)
def test_invalid_arrays_are_named(changes, message):
    arrays = {key: rows for key, rows in (D4RL | changes).items() if rows is not None}
    with pytest.raises(InputError, match=f"arrays.npz as demonstrations: expected {message}"):
        load_arrays(arrays)


@pytest.mark.parametrize(("obs", "action"), [(4, 0), (0, 3), (0, 0.5)])
def test_discrete_values_outside_their_space_are_rejected(obs, action):
    env = make_env(spaces.Discrete(4), spaces.Discrete(3))
    with pytest.raises(InputError, match=r"expected \w+ in Discrete"):
        load_arrays({"observations": [obs], "actions": [action]}, env)


@pytest.mark.parametrize("write_file", [write_npz, write_d4rl, write_cs285, write_numpy_1_pickle])
def test_empty_truncated_and_mislabelled_files_are_told_apart(write_file):
    path = Path(write_file())
    contents = path.read_bytes()
    for damaged, message in (
        (b"", "the file is empty"),
        (contents[: len(contents) // 2], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "starts with b'version|signature not"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            load_demonstrations(path, make_env())


@pytest.mark.parametrize(
    ("source", "message"),
    [("none.npz", "No such file"), ("demos.csv", "expected a .npz, .hdf5 or .pkl file")],
)
def test_unknown_sources_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        load_demonstrations(source, make_env())


def test_no_code_from_a_file_is_run():
    Path("demos.pkl").write_bytes(pickle.dumps([{"observation": UnpicklingSentinel()}]))
    with pytest.raises(InputError, match=r"only arrays and containers, found posix\.mkdir"):
        load_demonstrations("demos.pkl", make_env())
    with pytest.raises(InputError, match="expected 'observations' to be a numeric array"):
        load_arrays({"observations": np.array([UnpicklingSentinel()]), "actions": ACTIONS})
    path = Path(write_minari_directory(), "data", "metadata.json")
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=r"expected metadata\.json to give"):
        load_demonstrations(path.parent, make_env())
    assert not Path("ran").exists()


@pytest.mark.parametrize("layout", ["rows", "next_observations", "episodes"])
def test_a_large_file_loads_within_twice_its_size(layout):
    obs = np.arange(200_001, dtype=np.float32)[:, None].repeat(17, axis=1)
    arrays = {"obs": obs[:-1], "acts": np.ones((200_000, 6), "f"), "rews": np.ones(200_000, "f")}
    if layout == "next_observations":
        arrays["next_obs"] = obs[1:]
    elif layout == "episodes":
        arrays = {key: rows.reshape(200, 1000, -1) for key, rows in arrays.items()}
    np.savez("large.npz", **arrays)
    env = make_env(spaces.Box(0, np.inf, (17,)), spaces.Box(-1, 1, (6,)))
    tracemalloc.start()
    demos = load_demonstrations("large.npz", env)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert demos.obs.nbytes < peak_bytes < 2 * os.path.getsize("large.npz")
