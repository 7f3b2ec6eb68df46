"""The deterministic policy gradient beside the stochastic one, on a quadratic continuous bandit.

    python benchmarks/dpg_bandit.py --plot docs/dpg_bandit.png

An action a costs (a - 4)' C (a - 4), where C has eigenvalues 0.1 and 1 along random axes. Both
learners act with Gaussian noise around parameters theta, and fit a compatible linear critic to one
reward a step. They differ in the actor's gradient. Each one's settings are tuned on five problems
and reported on twenty others. Equations are from Silver et al.,
https://proceedings.mlr.press/v32/silver14.html.
"""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

SIGMAS = (0.1, 0.3, 1.0)
ACTOR_RATES = np.logspace(-3.5, -1, 6)
CRITIC_RATES = (0.1, 0.3, 1.0)
TUNING_SEEDS = range(5)
TEST_SEEDS = range(5, 25)

# The actor's gradient, from the critic's weights w, the action's deviation from theta, and sigma.
type Gradient = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def compute_deterministic_gradient(
    w: np.ndarray, deviation: np.ndarray, sigma: np.ndarray
) -> np.ndarray:
    """COPDAC-Q (Eq. 20). With Q = v + w'(a - theta), dQ/da is w, whichever action was sampled."""
    return w


def compute_stochastic_gradient(
    w: np.ndarray, deviation: np.ndarray, sigma: np.ndarray
) -> np.ndarray:
    """Eq. 3: the score function of the sampled action, times the critic's advantage for it."""
    return deviation / sigma**2 * (w * deviation).sum(-1, keepdims=True)


def train_bandit(
    gradient: Gradient, settings: np.ndarray, dim: int, seeds: range, step_count: int
) -> np.ndarray:
    """The cost of theta, (step, setting, seed), for rows of (sigma, actor rate, critic rate)."""
    rng = np.random.default_rng(list(seeds))
    axes = np.linalg.qr(rng.normal(size=(len(seeds), dim, dim))).Q
    roots = axes * np.sqrt(np.resize([0.1, 1.0], dim))  # C = roots @ roots'

    def compute_cost(action: np.ndarray) -> np.ndarray:
        """(setting, seed, dim) -> (setting, seed, 1)."""
        return np.square((action - 4).swapaxes(0, 1) @ roots).sum(-1).T[..., None]

    sigma, actor_rate, critic_rate = settings.T[..., None, None]
    theta = np.zeros((len(settings), len(seeds), dim))
    w = np.zeros_like(theta)
    v = -compute_cost(theta)
    costs = []
    with np.errstate(over="ignore", invalid="ignore"):  # some settings diverge
        for _ in range(step_count):
            deviation = sigma * rng.normal(size=(len(seeds), dim))
            # Eq. 19, with nothing to bootstrap from: a bandit ends after one step.
            error = -compute_cost(theta + deviation) - v - (w * deviation).sum(-1, keepdims=True)
            theta += actor_rate * gradient(w, deviation, sigma)
            w += critic_rate * error * deviation / (dim * sigma**2)  # Eq. 21, at a unit scale
            v += critic_rate * error  # Eq. 22
            costs.append(compute_cost(theta)[..., 0])
    return np.nan_to_num(np.array(costs), nan=np.inf, posinf=np.inf)


def train_with_tuned_settings(gradient: Gradient, dim: int, step_count: int) -> np.ndarray:
    """Costs on TEST_SEEDS, (step, seed), at the settings with the least mean log cost in tuning."""
    grid = np.array(list(product(SIGMAS, ACTOR_RATES, CRITIC_RATES)))
    tuning_costs = train_bandit(gradient, grid, dim, TUNING_SEEDS, step_count)
    best_index = np.log(tuning_costs).mean((0, 2)).argmin()
    return train_bandit(gradient, grid[[best_index]], dim, TEST_SEEDS, step_count)[:, 0]


def main(plot: Path = Path("dpg_bandit.png"), steps: int = 10_000) -> None:
    """Print each learner's median cost at three steps, and plot cost against steps.

    Args:
        plot: the figure to write
        steps: rewards that each learner observes
    """
    figure = Figure(figsize=(10, 3), layout="constrained")
    reported_steps = (steps // 10, steps // 3, steps)
    learners = {
        "COPDAC-Q": compute_deterministic_gradient,
        "stochastic": compute_stochastic_gradient,
    }
    print(f"| dimensions | learner | {' | '.join(f'{step} steps' for step in reported_steps)} |")
    print("|--:|---|--:|--:|--:|")
    for dim, axes in zip((10, 25, 50), figure.subplots(1, 3, sharey=True), strict=True):
        for name, gradient in learners.items():
            costs = train_with_tuned_settings(gradient, dim, steps)
            low, median, high = np.quantile(costs, [0.25, 0.5, 0.75], axis=1)
            axes.semilogy(median, label=name)
            axes.fill_between(range(steps), low, high, alpha=0.25)
            cells = [f"{median[step - 1]:.2g}" for step in reported_steps]
            print(f"| {dim} | {name} | {' | '.join(cells)} |")
        axes.set(title=f"{dim} dimensions", xlabel="steps")
    figure.axes[0].set_ylabel("cost")
    figure.axes[0].legend()
    figure.savefig(plot, dpi=80)


if __name__ == "__main__":
    tyro.cli(main)
