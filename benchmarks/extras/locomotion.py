"""diayn.py's --preset locomotion: the settings that depend on the MuJoCo body."""

import json
from typing import Protocol

from onefile_rl.datasets import InputError
from onefile_rl.datasets.errors import wrap_load_errors

EPISODE_LENGTH = 200
POSITION_DIMS = {
    "HalfCheetah-v5": (0,),
    "Hopper-v5": (0,),
    "Walker2d-v5": (0,),
    "Ant-v5": (0, 1),
    "Humanoid-v5": (0, 1),
    "Swimmer-v5": (0, 1),
}
BODIES_WITH_CONTACT_FORCES = ("Ant-v5", "Humanoid-v5")


class Settings(Protocol):
    env_id: str
    env_kwargs: str
    position_dims: tuple[int, ...]
    discriminator_dims: tuple[int, ...]


def configure_body(args: Settings) -> None:
    """Add the position to the observation, and select it. Values that `args` has are kept."""
    defaults = {"max_episode_steps": EPISODE_LENGTH}
    if args.env_id in POSITION_DIMS:
        defaults["exclude_current_positions_from_observation"] = False
    if args.env_id in BODIES_WITH_CONTACT_FORCES:  # too sparse for frozen statistics
        defaults["include_cfrc_ext_in_observation"] = False
    with wrap_load_errors(args.env_kwargs, "--env-kwargs, which must be a JSON object"):
        env_kwargs = defaults | json.loads(args.env_kwargs)
    args.env_kwargs = json.dumps(env_kwargs)

    if len(args.position_dims) == 0:
        if env_kwargs.get("exclude_current_positions_from_observation"):
            raise InputError("--preset locomotion needs the position, which --env-kwargs excludes")
        if args.env_id not in POSITION_DIMS:
            raise InputError(
                f"--preset locomotion knows the position only in {', '.join(POSITION_DIMS)}; "
                f"for {args.env_id}, pass its indices in the observation as --position-dims"
            )
        args.position_dims = POSITION_DIMS[args.env_id]
    if len(args.discriminator_dims) == 0:
        args.discriminator_dims = args.position_dims
