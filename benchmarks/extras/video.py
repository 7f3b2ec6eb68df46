"""--capture-video: replays a recorded episode in an env that renders."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from onefile_rl.datasets import InputError

type EnvFactory = Callable[..., gym.Env]  # takes keyword arguments for gym.make


class Episode(Protocol):
    @property
    def episode_seed(self) -> int | None: ...

    @property
    def actions(self) -> Sequence[Any]: ...


def configure_rendering() -> None:
    """Select a headless OpenGL backend if there is no display. MuJoCo reads it on import."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "osmesa" if find_library("OSMesa") else "egl")


def make_render_env(make_env: EnvFactory, **image_size: int) -> gym.Env:
    """An env that renders arrays. MuJoCo's camera follows the body, unless one has been chosen."""
    with make_env() as env:
        simulator: Any = env.unwrapped
    if not hasattr(simulator, "mujoco_renderer"):
        return make_env(render_mode="rgb_array")
    options: dict[str, Any] = dict(image_size)
    cameras = [simulator.model.camera(index).name for index in range(simulator.model.ncam)]
    if "track" in cameras and not any("camera" in name for name in simulator.spec.kwargs):
        options["camera_name"] = "track"
    env = make_env(render_mode="rgb_array", **options)
    simulator = env.unwrapped
    simulator.model.light_castshadow[:] = 0  # shadows and reflections are slow in software
    simulator.model.mat_reflectance[:] = 0
    return env


@contextmanager
def open_video(path: Path, env: gym.Env) -> Iterator[tuple[Any, int]]:
    """A writer for about 30 frames per second, and the number of env steps per frame."""
    import imageio.v2 as imageio

    steps_per_second = env.metadata.get("render_fps") or 30
    stride = max(round(steps_per_second / 30), 1)
    path.parent.mkdir(exist_ok=True)
    options: Any = {"format": "FFMPEG", "fps": steps_per_second / stride, "macro_block_size": 2}
    with imageio.get_writer(path, **options) as writer:
        yield writer, stride


def record_episode(make_env: EnvFactory, episode: Episode, path: Path) -> None:
    with make_render_env(make_env) as env, open_video(path, env) as (writer, stride):
        env.reset(seed=episode.episode_seed)
        for index, action in enumerate(episode.actions):
            if index % stride == 0:
                writer.append_data(np.asarray(env.render()))
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                break


def check_rendering(make_env: EnvFactory) -> None:
    """Encode one frame. Call this before any other env is made, as it configures MuJoCo."""
    configure_rendering()
    make_env().close()  # a failure here has nothing to do with rendering
    try:
        with make_render_env(make_env) as env, TemporaryDirectory() as directory:
            env.reset(seed=0)
            with open_video(Path(directory, "frame.mp4"), env) as (writer, _):
                writer.append_data(np.asarray(env.render()))
    except Exception as error:
        raise InputError(
            "--capture-video needs an env that renders rgb_array, `pip install imageio-ffmpeg "
            f"pygame-ce` and, for MuJoCo without a display, `apt install libosmesa6`: {error!r}"
        ) from error
