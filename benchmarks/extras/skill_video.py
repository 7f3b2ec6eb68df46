"""diayn.py's --capture-video: a grid with one labelled tile per skill."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
from PIL import Image, ImageDraw

from .video import EnvFactory, Episode, make_render_env, record_episode

MAX_FRAME_COUNT = 100
FRAMES_PER_SECOND = 12  # approximate: a frame is a whole number of env steps
MAX_TILE_SIZE = 240
MAX_GRID_SIZE = 960


def record_skills(make_env: EnvFactory, episodes: Sequence[Episode], path: Path) -> None:
    """Record the start of `episodes[z]` in tile z, or a single episode at full length and size."""
    if len(episodes) == 1:
        record_episode(make_env, episodes[0], path)
        return
    column_count = math.ceil(math.sqrt(len(episodes)))
    row_count = math.ceil(len(episodes) / column_count)
    size = min(MAX_GRID_SIZE // column_count, MAX_TILE_SIZE)
    with make_render_env(make_env, width=size, height=size) as env:
        steps_per_second = env.metadata.get("render_fps") or 30
        stride = max(round(steps_per_second / FRAMES_PER_SECOND), 1)
        tiles = [
            render_tile(env, episode, str(skill), size, stride)
            for skill, episode in enumerate(episodes)
        ]

    path.parent.mkdir(exist_ok=True)
    options: Any = {"format": "FFMPEG", "fps": steps_per_second / stride, "macro_block_size": 2}
    with imageio.get_writer(path, **options) as writer:
        for index in range(max(map(len, tiles))):
            grid = Image.new("RGB", (size * column_count, size * row_count))
            for skill, frames in enumerate(tiles):
                row, column = divmod(skill, column_count)
                frame = frames[min(index, len(frames) - 1)]  # a short episode holds its last frame
                grid.paste(frame, (size * column, size * row))
            writer.append_data(np.asarray(grid))


def render_tile(
    env: gym.Env, episode: Episode, label: str, size: int, stride: int
) -> list[Image.Image]:
    """Replay `episode`, and render every `stride`-th step."""
    frames = []
    env.reset(seed=episode.episode_seed)
    for index, action in enumerate(episode.actions[: MAX_FRAME_COUNT * stride]):
        if index % stride == 0:
            frame = Image.fromarray(np.asarray(env.render())).resize((size, size))
            image_draw = ImageDraw.Draw(frame)
            image_draw.text((4, 2), label, font_size=18, stroke_width=2, stroke_fill="black")
            frames.append(frame)
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break
    return frames
