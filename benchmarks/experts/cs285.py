"""The expert pickles of Berkeley's CS285, homework 1."""

import math
from pathlib import Path

import numpy as np

from onefile_rl.datasets.pickle_files import load_pickle

from .policy import Policy

STD_EPSILON = 1e-6  # which the experts add to the observations' standard deviation


def read_cs285_policy(path: Path) -> Policy:
    """The policy's mean action, unclipped."""
    stored = load_pickle(path)
    if not isinstance(stored, dict) or stored.get("nonlin_type") != "tanh":
        raise ValueError("expected a CS285 policy with tanh layers")
    network = stored["GaussianPolicy"]
    moments = network["obsnorm"]["Standardizer"]
    mean = moments["mean_1_D"].ravel()
    variance = np.maximum(moments["meansq_1_D"].ravel() - mean**2, 0)
    hidden = network["hidden"]["FeedforwardNet"]
    layers = []
    for layer in [*(hidden[name] for name in sorted(hidden)), network["out"]]:
        affine = layer["AffineLayer"]
        layers.append(("Linear", {"weight": affine["W"].T, "bias": affine["b"].ravel()}))
        layers.append(("Tanh", {}))
    contents = {
        "obs_mean": mean,
        "obs_std": np.sqrt(variance) + STD_EPSILON,
        "obs_clip": math.inf,
        "context": np.zeros(0),
        "layers": layers[:-1],
        "output": "raw",
    }
    return Policy(contents, source=path)
