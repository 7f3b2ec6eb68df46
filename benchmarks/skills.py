"""Exports the skills of a DIAYN run, and identifies them from trajectories.

python benchmarks/skills.py export runs/NAME 3 skill-3.pt
python benchmarks/skills.py identify runs/NAME states.npy
python benchmarks/skills.py retrieval runs/NAME
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from onefile_rl import diayn, load_policy
from onefile_rl.datasets.errors import InputError, wrap_load_errors
from onefile_rl.datasets.observations import reshape_rows
from onefile_rl.experts import read_policy_file


def export_skill(run: Path, skill: int, out: Path, /) -> None:
    """Write one skill as a policy file, for --init-policy or --expert."""
    context = load_policy(run, skill=skill).context
    if out.exists() or out.suffix != ".pt":
        raise InputError(f"{out} must be a new file whose name ends in .pt")
    diayn.write_atomically(out, read_policy_file(run) | {"context": context})
    print(f"Skill {skill} is in {out}")


def load_run(run: Path) -> tuple[diayn.Args, diayn.Agent]:
    args = diayn.Args(resume=str(run), eval_only=True, device="cpu")
    if args.include_actions:
        raise InputError(f"{run} used --include-actions, so states alone cannot identify a skill")
    diayn.configure_torch(args)
    with diayn.EpisodeRecorder(diayn.make_env(args)) as env:
        agent = diayn.make_agent(args, env)
    diayn.load_agent(args, agent)
    return args, agent


def compute_posterior(args: diayn.Args, agent: diayn.Agent, states: np.ndarray) -> np.ndarray:
    """The product of q(z|s) over a trajectory's states, normalised over the skills."""
    obs = torch.tensor(states, dtype=torch.float32)
    # infer_skills scores the states after the first, and here the first counts too.
    log_q = diayn.infer_skills(args, agent, torch.cat([obs[:1], obs]))
    return log_q.double().sum(0).softmax(0).numpy()


def read_states(path: Path, obs_dim: int) -> np.ndarray:
    with wrap_load_errors(path, "a trajectory"):
        if path.suffix.lower() not in (".npy", ".npz"):
            raise ValueError("expected a .npy or .npz file")
        states = np.load(path, allow_pickle=False)
        if not isinstance(states, np.ndarray):
            with states as archive:
                states = archive[{key.lower(): key for key in archive}["observations"]]
        return reshape_rows("states", states, (obs_dim,))


def identify_skill(run: Path, states: Path, /) -> tuple[int, float]:
    """Find the skill that best explains a .npy of observations, or a .npz with `observations`."""
    args, agent = load_run(run)
    posterior = compute_posterior(args, agent, read_states(states, len(agent.normalizer.mean)))
    print(f"Skill {posterior.argmax()}, with confidence {posterior.max():.3f}")
    return int(posterior.argmax()), float(posterior.max())


def measure_retrieval(run: Path, /, episodes: int = 5) -> float:
    """Measure how often the skill is identified from a new episode with sampled actions."""
    if episodes < 1:
        raise InputError(f"--episodes must be above 0, not {episodes}")
    args, agent = load_run(run)
    is_correct = []
    with diayn.EpisodeRecorder(diayn.make_env(args), history_length=None) as env:
        for episode, skill in np.ndindex(episodes, args.num_skills):
            env.reset(seed=diayn.derive_seed(args, "retrieve", episode, skill))
            while not env.done:
                obs = env.observations[-1][None]
                env.step(diayn.select_action(agent, obs, torch.tensor([skill]), explore=True)[0])
            posterior = compute_posterior(args, agent, np.array(env.observations))
            is_correct.append(posterior.argmax() == skill)
    print(f"Identified the skill of {sum(is_correct)} of {len(is_correct)} trajectories")
    return float(np.mean(is_correct))


def main() -> None:
    commands: dict[str, Callable[..., Any]] = {
        "export": export_skill,
        "identify": identify_skill,
        "retrieval": measure_retrieval,
    }
    try:
        tyro.extras.subcommand_cli_from_dict(commands)
    except (InputError, diayn.RunError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
