"""Makes the experts that `--expert shipped` finds, from a sweep's SAC runs on the -v4 tasks.

    python benchmarks/ship_experts.py runs/published/sac__Hopper-v4__1 --out runs/experts

Each policy is evaluated on its own task and on that task's -v5. One that keeps nine tenths of its
return there is listed for both in returns.json, whose other entries stay. A table is printed.
"""

import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

from onefile_rl.cs285_experts import REMOVED_INPUTS
from onefile_rl.experts import Policy, read_policy_file, record_demonstrations
from onefile_rl.report import read_sweep_record

EXPERTS_DIRECTORY = Path(__file__).resolve().with_name("experts")
# For each observation feature of a -v5 task, its index in -v4's; or -1 where it is new.
V5_SOURCE_INDICES = {
    "Ant-v5": np.r_[:27, [-1] * 78],  # contact forces
    "Humanoid-v5": np.delete(np.arange(376), REMOVED_INPUTS["Humanoid-v5"]),  # always 0
}

type StoredPolicy = dict[str, Any]  # the contents of a policy.pt
type IndexEntry = dict[str, Any]  # one task's value in returns.json


@dataclass(frozen=True)
class Args:
    """Evaluate SAC policies, and store them as experts."""

    runs: tyro.conf.Positional[tuple[Path, ...]]  # a finished SAC run for each -v4 task
    out: Path = EXPERTS_DIRECTORY  # where the files of the runs' tasks are replaced
    episodes: int = 50  # per evaluation, from reset seeds 0, 1, 2 and so on
    min_v5_ratio: float = 0.9  # of its -v4 return that a policy must earn to be listed for -v5


def convert_to_v5(policy: StoredPolicy, env_id: str) -> StoredPolicy:
    """The same policy for the observations of `env_id`. New features get zero weight."""
    source_indices = torch.from_numpy(V5_SOURCE_INDICES[env_id])

    def select_features(tensor: torch.Tensor, fill_value: float) -> torch.Tensor:
        return torch.where(source_indices < 0, fill_value, tensor[..., source_indices])

    (layer_type, first_layer), *other_layers = policy["layers"]
    first_layer = first_layer | {"weight": select_features(first_layer["weight"], 0)}
    return policy | {
        "env_id": env_id,
        "obs_mean": select_features(policy["obs_mean"], 0),
        "obs_std": select_features(policy["obs_std"], 1),
        "layers": [(layer_type, first_layer), *other_layers],
    }


def evaluate_policy(policy: StoredPolicy, env_id: str, episode_count: int) -> IndexEntry:
    with gym.make(env_id) as env:
        returns = record_demonstrations(Policy(policy).act, env, range(episode_count)).returns
    return {
        "file": f"{policy['env_id']}.pt",
        "episodes": episode_count,
        "return": round(np.mean(returns)),
        "return_std": round(np.std(returns)),
        "worst": round(min(returns)),
    }


def read_run(directory: Path) -> tuple[StoredPolicy, IndexEntry]:
    """A run's policy, and its origin as the sweep recorded it."""
    policy = read_policy_file(directory)
    record = read_sweep_record(directory.resolve())
    is_plain_v4 = policy["env_id"].endswith("-v4") and policy["env_kwargs"] == "{}"
    if not (policy["algorithm"] == "sac" and is_plain_v4 and record.get("finished")):
        raise ValueError(
            f"{directory} is not a sweep's finished SAC run on a -v4 task, with no --env-kwargs"
        )
    return policy, {key: record[key] for key in ("command", "commit", "precision")}


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(f"{path.name}.partial")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)


def save_policy(policy: StoredPolicy, directory: Path) -> None:
    torch.save(policy, content := io.BytesIO())
    write_atomically(directory / f"{policy['env_id']}.pt", content.getvalue())


def export_expert(args: Args, policy: StoredPolicy) -> dict[str, IndexEntry]:
    """Evaluate and store one policy. Returns the entries of the tasks to list it for."""
    v4_id = policy["env_id"]
    v5_id = v4_id.replace("-v4", "-v5")
    v5_policy = convert_to_v5(policy, v5_id) if v5_id in V5_SOURCE_INDICES else policy
    entries = {
        v4_id: evaluate_policy(policy, v4_id, args.episodes),
        v5_id: evaluate_policy(v5_policy, v5_id, args.episodes),
    }
    cells = ["{return:,} ± {return_std:,} | {worst:,}".format_map(x) for x in entries.values()]
    print(f"| {v4_id.removesuffix('-v4')} | {' | '.join(cells)} |", flush=True)

    save_policy(policy, args.out)
    if entries[v5_id]["return"] >= args.min_v5_ratio * entries[v4_id]["return"]:
        save_policy(v5_policy, args.out)
    else:
        del entries[v5_id]
        (args.out / f"{v5_id}.pt").unlink(missing_ok=True)
    return entries


def main(args: Args) -> None:
    if args.episodes < 1:
        raise ValueError(f"--episodes must be above 0, not {args.episodes}")
    torch.set_num_threads(1)
    runs = [read_run(directory) for directory in args.runs]
    index_path = args.out / "returns.json"
    index = json.loads(index_path.read_bytes()) if index_path.exists() else {}
    args.out.mkdir(parents=True, exist_ok=True)
    print("| task | -v4 return | worst | -v5 return | worst |\n|---|--:|--:|--:|--:|")
    for policy, origin in runs:
        index.pop(policy["env_id"].replace("-v4", "-v5"), None)
        for env_id, entry in export_expert(args, policy).items():
            index[env_id] = entry | origin
        content = json.dumps(dict(sorted(index.items())), indent=2)
        write_atomically(index_path, f"{content}\n".encode())


if __name__ == "__main__":
    try:
        main(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
