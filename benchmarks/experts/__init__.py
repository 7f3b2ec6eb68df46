"""Shipped experts, this project's policies as modules, and readers of other projects' policies.

docs/demonstrations.md describes the formats. No reader runs code from a file.
"""

from onefile_rl.datasets.errors import InputError

from .fine_tuning import init_actor_from_policy
from .loading import Expert, load_expert
from .policy import Policy, load_policy, read_policy_file
from .recording import record_demonstrations
from .shipped import find_shipped_expert

__all__ = [
    "Expert",
    "InputError",
    "Policy",
    "find_shipped_expert",
    "init_actor_from_policy",
    "load_expert",
    "load_policy",
    "read_policy_file",
    "record_demonstrations",
]
