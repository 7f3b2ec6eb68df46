"""Compares the env that a file names with the env of the run."""

import re

import gymnasium as gym


def normalize_task_name(env_id: str) -> str:
    """Drop the module, namespace, version, case and punctuation: a:b/My_Task-v2 gives mytask."""
    name = re.sub(r".*[:/]|-v\d+$", "", env_id)
    return re.sub(r"[\W_]", "", name).casefold()


def get_builtin_class_name(env_id: str) -> str | None:
    """The class of one of gymnasium's own envs, which all of its versions and variants share."""
    for spec in gym.registry.values():
        is_builtin = str(spec.entry_point).startswith("gymnasium.envs.") and not spec.namespace
        if is_builtin and normalize_task_name(spec.id) == normalize_task_name(env_id):
            return str(spec.entry_point).rpartition(":")[2]
    return None


def is_same_task(first_id: str, second_id: str) -> bool:
    first_class = get_builtin_class_name(first_id)
    second_class = get_builtin_class_name(second_id)
    if first_class and second_class:
        return first_class == second_class  # HumanoidStandup is not Humanoid
    first_name = normalize_task_name(first_id)
    second_name = normalize_task_name(second_id)
    return first_name in second_name or second_name in first_name  # SparseHopper is Hopper


def check_task(stored_env_id: str | None, env: gym.Env) -> None:
    """Raise ValueError if `stored_env_id` is plainly another task than `env`."""
    if not stored_env_id or env.spec is None:
        return
    env_ids = [env.spec.id, env.spec.kwargs.get("env_id")]
    if env.unwrapped.spec:
        env_ids.append(env.unwrapped.spec.id)
    if any(is_same_task(stored_env_id, env_id) for env_id in env_ids if isinstance(env_id, str)):
        return
    # A user's env may wrap or subclass the stored task under an unrelated id.
    class_names = [env_class.__name__ for env_class in type(env.unwrapped).__mro__]
    if get_builtin_class_name(stored_env_id) not in class_names:
        raise ValueError(f"it was made for {stored_env_id}, which is not {env.spec.id}")
