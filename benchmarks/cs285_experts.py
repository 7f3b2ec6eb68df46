"""Rewrites a CS285 expert, made for a -v2 task, to take the observations of a -v4 or -v5 one.

    python benchmarks/cs285_experts.py experts/Humanoid.pkl Humanoid-v4 adapted.pkl

The later Ant and Humanoid omit some inputs, which were zero. Humanoid's body masses also differ,
and an expert that saw them as constants would scale the difference up some 200,000 times.
"""

import pickle
from pathlib import Path

import numpy as np
import tyro

from onefile_rl.datasets.pickle_files import load_pickle
from onefile_rl.experts.cs285 import STD_EPSILON

REMOVED_INPUTS = {
    "Ant-v4": np.r_[27:111],
    "Ant-v5": np.r_[27:33],
    "Humanoid-v5": np.r_[45:55, 185:191, 269:275, 292:298],
}
MIN_VARYING_STD = 1e-4  # an input with a smaller standard deviation was constant


def adapt_expert(source: Path, env_id: str, target: Path, /) -> None:
    """Write the expert in `source`, adapted to `env_id`, to the new file `target`."""
    expert = load_pickle(source)
    network = expert["GaussianPolicy"]
    moments = network["obsnorm"]["Standardizer"]
    first_layer = network["hidden"]["FeedforwardNet"]["layer_0"]["AffineLayer"]
    mean = moments["mean_1_D"].ravel()
    std = np.sqrt(np.maximum(moments["meansq_1_D"].ravel() - mean**2, 0))
    weight = first_layer["W"] * (std >= MIN_VARYING_STD)[:, None]  # (inputs, hidden)

    removed = np.array(REMOVED_INPUTS.get(env_id, []), int)
    normalized_zeros = -mean / (std + STD_EPSILON)
    first_layer["b"] = first_layer["b"] + normalized_zeros[removed] @ weight[removed]
    first_layer["W"] = np.delete(weight, removed, axis=0)
    for key in ("mean_1_D", "meansq_1_D"):
        moments[key] = np.delete(moments[key], removed, axis=1)
    with target.open("xb") as file:
        pickle.dump(expert, file)


if __name__ == "__main__":
    tyro.cli(adapt_expert)
