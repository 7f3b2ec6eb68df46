"""Tasks that gymnasium lacks. Select one with `--env-id onefile_rl.tasks:DeepSea-v0`.

In a clone, the prefix `benchmarks.tasks` works too.
"""

import gymnasium as gym

# For tasks that end their own episodes. The scripts warn about an env without a time limit.
UNREACHED_STEP_LIMIT = 100_000

for name, entry_point, step_limit in [
    ("DeepSea-v0", "sparse:DeepSea", UNREACHED_STEP_LIMIT),
    ("SwingUp-v0", "sparse:SwingUp", 500),
    ("CheetahGoal-v0", "sparse:make_cheetah_goal", 200),
    ("AntGoal-v0", "sparse:make_ant_goal", 500),
    ("MiniGrid-v0", "gridworlds:make_minigrid", UNREACHED_STEP_LIMIT),
    ("Point-v0", "point:Point", 100),
    ("Skills-v0", "skills:Skills", UNREACHED_STEP_LIMIT),
    ("WikiTables-v0", "wikitables:WikiTables", None),
    ("MinAtar-v0", "pixels:MinAtar", 5_000),
    ("Atari-v0", "pixels:make_atari", 27_000),
]:
    gym.register(name, f"{__name__}.{entry_point}", max_episode_steps=step_limit)
