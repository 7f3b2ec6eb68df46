"""MAPO's adapter for gymnasium envs."""

from functools import partial

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mapo
from helpers import assert_rejected, load_checkpoint, train
from onefile_rl.tasks.episodes import EpisodeTask

LEARNER = {"hidden_sizes": (32,), "batch_size": 8, "learning_rate": 0.01, "search_steps": 100}


class Corridor(gym.Env):
    """Actions -1 and 0 leave the position as it is, and 1 advances it. The best return is -3."""

    action_space = gym.spaces.Discrete(3, start=-1)
    observation_space = gym.spaces.Discrete(4)
    open_count = 0
    position = 0

    def __init__(self, exclusive=False, shared=False, array_reward=False):
        if exclusive and Corridor.open_count:
            raise ConnectionError("simulator port is in use")
        Corridor.open_count += 1
        self.owner = Corridor if shared else self
        self.reward = np.array([-1.0]) if array_reward else -1.0

    def reset(self, *, seed=None, options=None):
        self.owner.position = 0
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.owner.position += action == 1
        return self.owner.position, self.reward, self.owner.position == 3, False, {}

    def close(self):
        Corridor.open_count -= 1


gym.register("Corridor-v0", Corridor, max_episode_steps=30)


@pytest.fixture(autouse=True)
def reset_open_count():
    Corridor.open_count = 0


def make_task(env_id, **kwargs):
    make_env = partial(gym.make, env_id, **kwargs)
    return EpisodeTask(make_env(), make_env, max_instances=3)


@pytest.fixture(scope="module")
def taxi():
    return make_task("Taxi-v4", max_episode_steps=30)


def test_splits_share_no_initial_observation(taxi):
    train_starts, dev_starts, test_starts = (
        {problem.start().seen.tobytes() for problem in taxi.problems(split)}
        for split in ("train", "dev", "test")
    )
    assert not (train_starts & dev_starts or train_starts & test_starts or dev_starts & test_starts)
    assert min(len(dev_starts), len(test_starts)) > 30
    assert taxi.held_out


def test_action_mask_is_the_valid_set(taxi):
    _, info = gym.make("Taxi-v4").reset(seed=0)
    problem = taxi.problems("train")[0]
    assert problem.start().valid == np.flatnonzero(info["action_mask"]).tolist()
    (program,) = mapo.search_programs(problem, 1, 10_000)
    assert program[-1] == 5  # the drop-off
    assert mapo.search_programs(problem, 1, 10_000) == [program]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 5)), max_size=25))
def test_any_state_can_be_continued_again(taxi, choices):
    states = [problem.start() for problem in taxi.problems("dev")[:2]]
    for index, choice in choices:
        state = states[index % len(states)]
        states.append(state.then(state.valid[choice % len(state.valid)]))
    assert len(taxi.instances) <= 3
    env = taxi.make_env()
    for state in states:
        obs, _ = env.reset(seed=state.seed)
        episode_return = 0
        for action in state.actions:
            obs, reward, *_ = env.step(action)
            episode_return += reward
        assert (state.seen.argmax(), state.episode_return) == (obs, episode_return)


def test_solves_frozen_lake_reports_a_training_return_and_records_video(capsys):
    settings = {"env_id": "FrozenLake-v1", "env_kwargs": {"is_slippery": False}}
    result = train(mapo, capture_video=True, total_updates=60, **LEARNER | settings)
    assert (result["eval_return"], result["held_out"]) == (1, False)
    assert "training return" in capsys.readouterr().out
    assert load_checkpoint()["settings"]["memory_size"] == 2  # the task's default
    assert len(list(imageio.get_reader("run/videos/step-60.mp4").iter_data())) >= 6


def test_learns_the_shortest_route_with_array_rewards():
    result = train(mapo, env_id="Corridor-v0", env_kwargs={"array_reward": True}, **LEARNER)
    assert result["eval_return"] == pytest.approx(-3)
    assert Corridor.open_count == 0


@pytest.mark.parametrize(("kind", "cause"), [("exclusive", "port is in use"), ("shared", "share")])
def test_single_instance_env_trains_without_evaluation(kind, cause):
    settings = {"env_id": "Corridor-v0", "env_kwargs": {kind: True}, "total_updates": 3}
    assert_rejected(mapo, f"{cause}.*--eval-episodes 0", **settings)
    assert train(mapo, eval_episodes=0, **settings | LEARNER)["step"] == 3
    programs = mapo.ProgramTable({} for _ in range(400))
    programs.load_state_dict(load_checkpoint()["buffer"]["programs"])
    assert all(programs)
    assert all(program.count(2) == 3 for known in programs for program in known)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env_id": "FrozenLake-v1"}, "FrozenLake-v1 is not deterministic"),
        ({"env_id": "Taxi-v4", "env_kwargs": {"is_rainy": True}}, "is not deterministic"),
        ({"env_id": "Pendulum-v1"}, "mapo needs Discrete"),
    ],
)
def test_unsupported_env_is_rejected(changes, message):
    assert_rejected(mapo, message, **changes)
