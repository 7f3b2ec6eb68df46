"""diayn.py's --plot: where each skill goes, and Q under the policy."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from .skill_metrics import Episode

SAMPLE_COUNT = 200  # actions sampled from the policy in each panel
ACTION_GRID = torch.linspace(-1, 1, 50)

type QFunction = Callable[[np.ndarray, Tensor, Tensor], Tensor]  # obs, skill, action -> (B,)
type ActionSampler = Callable[[np.ndarray, Tensor], np.ndarray]  # obs, skill -> (B, action)


def get_trajectory_coordinates(episode: Episode, dims: Sequence[int]) -> dict[str, np.ndarray]:
    """Two named coordinates: the position if the env reports it, else observations from `dims`."""
    coordinates: dict[str, np.ndarray] = {
        key: np.hstack([info.get(key, np.nan) for info in episode.infos])
        for key in ("x_position", "y_position")
        if key in episode.infos[-1]
    }
    if not coordinates:
        obs = np.array(episode.observations)
        indices = dims or range(obs.shape[1])
        coordinates = {f"observation {index}": obs[:, index] for index in indices[:2]}
    if len(coordinates) == 1:
        return {"step": np.arange(len(episode.infos))} | coordinates
    return coordinates


def plot_traces(episodes: Sequence[Episode], dims: Sequence[int] = ()) -> Figure:
    """One line per skill. `episodes[z]` is an episode of skill z."""
    figure = Figure((6, 5), layout="constrained")
    axes = figure.subplots()
    for skill, episode in enumerate(episodes):
        (x_name, x), (y_name, y) = get_trajectory_coordinates(episode, dims).items()
        color = colormaps["turbo"]((skill + 0.5) / len(episodes))
        axes.plot(x, y, color=color, marker="o", markevery=[-1], linewidth=1)
        axes.annotate(f" {skill}", (x[-1], y[-1]), fontsize=8)
    axes.set(xlabel=x_name, ylabel=y_name, title="One episode of each skill, numbered at its end")
    return figure


def plot_q_values(
    episodes: Sequence[Episode], compute_q: QFunction, sample_actions: ActionSampler, discrete: bool
) -> Figure:
    """For the first six skills at their initial state: Q over actions, and sampled actions."""
    figure = Figure((9, 5.5), layout="constrained")
    figure.suptitle("Q at the first state, with the policy's samples in red")
    for skill, episode in enumerate(episodes[:6]):
        actions = build_action_grid(episode.actions[0], discrete)
        q = compute_q(*repeat_initial_state(episode, skill, len(actions)), actions)
        samples = sample_actions(*repeat_initial_state(episode, skill, SAMPLE_COUNT))
        axes = figure.add_subplot(2, 3, 1 + skill, title=f"skill {skill}")
        if discrete:
            plot_q_curve(axes, torch.arange(len(q)), q, samples.argmax(1))
        elif samples.shape[1] == 1:
            plot_q_curve(axes, ACTION_GRID, q, samples[:, 0])
        else:
            contours = axes.contourf(
                ACTION_GRID, ACTION_GRID, q.reshape(len(ACTION_GRID), -1).T, 12
            )
            figure.colorbar(contours, label="Q")
            axes.scatter(samples[:, 0], samples[:, 1], s=3, color="red")
            axes.set(xlabel="action 0", ylabel="action 1")
    return figure


def build_action_grid(policy_action: np.ndarray, discrete: bool) -> Tensor:
    """Every discrete action, or `policy_action` with its first two dimensions on a grid."""
    if discrete:
        return torch.eye(len(policy_action))
    dim_count = min(len(policy_action), 2)
    grid = torch.cartesian_prod(*[ACTION_GRID] * dim_count).reshape(-1, dim_count)
    actions = torch.tensor(policy_action).repeat(len(grid), 1)
    actions[:, :dim_count] = grid
    return actions


def repeat_initial_state(episode: Episode, skill: int, count: int) -> tuple[np.ndarray, Tensor]:
    return np.tile(episode.observations[0], (count, 1)), torch.full((count,), skill)


def plot_q_curve(axes: Axes, actions: Tensor, q: Tensor, samples: np.ndarray) -> None:
    axes.twinx().hist(
        samples, 20, range=(actions[0].item(), actions[-1].item()), color="red", alpha=0.3
    )
    axes.plot(actions, q, marker=".")
    axes.set(xlabel="action", ylabel="Q")


def log_plots(
    writer: SummaryWriter,
    step: int,
    episodes: Sequence[Episode],
    agent: Any,  # the Agent of diayn.py, or of a user's copy
    sample_actions: ActionSampler,
    dims: Sequence[int],
) -> None:
    """Save each plot as pictures/NAME-STEP.png in the run directory, and log it as eval/NAME."""

    @torch.no_grad()
    def compute_q(obs: np.ndarray, skill: Tensor, action: Tensor) -> Tensor:
        state = agent.append_skill(agent.normalizer(torch.tensor(obs)), skill)
        return agent.critic(state, action).amin(0)

    figures = {
        "traces": plot_traces(episodes, dims),
        "q_and_policy": plot_q_values(episodes, compute_q, sample_actions, agent.discrete),
    }
    directory = Path(writer.log_dir, "pictures")
    directory.mkdir(exist_ok=True)
    for name, figure in figures.items():
        path = directory / f"{name}-{step}.png"
        figure.savefig(path)
        writer.add_image(f"eval/{name}", imread(path), step, dataformats="HWC")
