# /// script
# requires-python = ">=3.14"
# dependencies = ["gymnasium[mujoco]>=1.4", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#                 "tqdm>=4.70", "tyro>=1.0"]
# ///
"""Behaviour cloning and DAgger: supervised learning of an expert's actions.

Round 0 clones the demonstrations. A clone's small errors lead it to states that they never show,
so each later round runs the learner, has the expert label the states it reached, adds them to the
buffer and trains on all of it. This is Algorithm 3.1 of Ross et al., "A Reduction of Imitation
Learning and Structured Prediction to No-Regret Online Learning", https://arxiv.org/abs/1011.0686.

    python algos/bc_dagger.py
    python algos/bc_dagger.py --env-id HalfCheetah-v5
    python algos/bc_dagger.py --env-id Hopper-v5 --expert runs/NAME
    python algos/bc_dagger.py --env-id Hopper-v5 --demos hopper.npz --gradient-steps 1e5

Differences from the paper:

- A round continues from the last one's weights for a fixed number of gradient steps, with a
  learning rate that falls to 0, since fitting the growing buffer afresh would take ever longer.
- The result is the last round's policy, not the best on validation, whose score would be biased.

In this script's logs and results, a step is a gradient step.
"""

import copy
import io
import json
import math
import os
import pkgutil
import re
import signal
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "bc_dagger"
# Settings that --resume cannot change, in addition to env_id and env_kwargs.
FIXED_SETTINGS = "demos demo_episodes gradient_steps hidden_sizes activation normalize_obs".split()
CS285_SETTINGS = {  # those of Berkeley's CS285, homework 1
    "transitions_per_round": 2_000,
    "gradient_steps": 1_000,
    "batch_size": 100,
    "learning_rate": 5e-3,
    "hidden_sizes": (64, 64),
    "activation": "tanh",
}

# From one flat observation to an action in the policy's units: values in [-1, 1], or an index.
type ActionFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(kw_only=True)
class Args:
    """Imitate demonstrations or an expert on a gymnasium task, by cloning and DAgger."""

    expert: str | None = None  # shipped, a run, policy.pt, module:function, CS285 .pkl or SB3 .zip
    demos: str | None = None  # .npz, .hdf5, .pkl, imitation or Minari data (default: run --expert)
    demo_episodes: int = 0  # use only this many episodes of --demos; 0 uses them all
    preset: Literal["default", "cs285"] = "default"  # cs285 changes the settings not given here
    rounds: int = 10  # including round 0; 1 is behaviour cloning, the default with no expert
    transitions_per_round: int = 5_000  # new states that the expert labels in each round
    beta: float = 0.0  # in round i, the expert's action is executed with probability beta^i
    gradient_steps: int = 1_000  # per round
    batch_size: int = 256  # labels per gradient step
    learning_rate: float = 5e-3  # at the start of each round
    hidden_sizes: tuple[int, ...] = (256, 256)  # widths of the policy's hidden layers
    activation: Literal["relu", "tanh"] = "relu"  # of the hidden layers
    normalize_obs: Literal["standardize", "center", "off"] = "standardize"  # over the buffer

    env_id: str = "Pendulum-v1"  # a gymnasium id, or module:Env-v0 from the working directory
    env_kwargs: str = "{}"  # keyword arguments of gym.make, as a JSON object
    seed: int = 1  # seeds the weights, the batches and every episode

    exp_name: str = ALGORITHM  # part of the run directory's name
    run_dir: str | None = None  # a new or empty output directory (default: under runs/)
    resume: str | None = None  # a run directory to continue; its settings become the defaults
    eval_only: bool = False  # with --resume: evaluate, write eval.json and change nothing else
    eval_freq: int = 0  # rounds between evaluations; 0 evaluates only at the end
    eval_episodes: int = 5  # episodes per evaluation; 0 disables evaluation
    save_freq: int = 1  # rounds between checkpoints; 0 saves only at the start and the end
    capture_video: bool = False  # record one episode of each evaluation
    track: bool = False  # log to Weights & Biases as well

    device: str = "auto"  # cpu, cuda, cuda:N or mps (untested); auto selects CUDA if available
    num_threads: int = 1  # CPU threads for torch
    precision: Literal["auto", "fp32", "bf16"] = "fp32"  # auto selects bf16 where it is native
    compile: bool = False  # compile the actor, which pays only for a large custom network

    def __new__(cls, **explicit: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["explicit_fields"] = set(explicit)
        return args

    def __post_init__(self) -> None:
        """Fields that were not passed take the resumed run's values, or else suit the others."""
        explicit_fields = vars(self)["explicit_fields"]
        defaults = (CS285_SETTINGS if self.preset == "cs285" else {}) | read_settings(self.resume)
        for name in defaults.keys() - explicit_fields:
            setattr(self, name, defaults[name])
        if not (self.expert or self.demos):
            self.expert = "swing-up" if self.env_id == "Pendulum-v1" else "shipped"
        if not self.expert and "rounds" not in explicit_fields:
            self.rounds = 1


# Network


class Agent(nn.Module):
    """All learned state. Any nn.Module with the same shapes can replace the actor."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args, discrete: bool = False) -> None:
        super().__init__()
        self.discrete = discrete
        self.normalizer = Normalizer(obs_dim, args.normalize_obs)
        # (B, obs) -> (B, action): values for [-1, 1], or one logit per discrete action
        self.actor = nn.Sequential()
        for in_dim, out_dim in pairwise([obs_dim, *args.hidden_sizes]):
            self.actor.append(nn.Linear(in_dim, out_dim))
            self.actor.append(nn.ReLU() if args.activation == "relu" else nn.Tanh())
        self.actor.append(nn.Linear(args.hidden_sizes[-1], action_dim))
        self.actor_optimizer = torch.optim.Adam(
            self.actor.parameters(), lr=args.learning_rate, fused=True
        )

        # Reported beside the learner's return.
        self.label_count = 0
        self.expert_return: float | None = None
        self.expert_return_std: float | None = None


# Objective


def compute_imitation_loss(output: Tensor, expert_action: Tensor, discrete: bool) -> Tensor:
    """The surrogate loss (DAgger, Eq. 1). A discrete `expert_action` is an index, shape (B,)."""
    if discrete:
        return F.cross_entropy(output, expert_action)
    # Actions are clipped to [-1, 1], so an output beyond the bound that its label is on is correct.
    is_clipped_to_label = (expert_action.abs() >= 1) & (output * expert_action >= 1)
    return torch.where(is_clipped_to_label, 0, output - expert_action).square().mean()


# Update


def update_agent(args: Args, agent: Agent, batch: Batch) -> dict[str, Tensor]:
    """One gradient step on the aggregated labels. Returns the metrics to log."""
    output = agent.actor(batch.obs).float()
    actor_loss = compute_imitation_loss(output, batch.action, agent.discrete)
    actor_loss.backward()
    agent.actor_optimizer.step()
    agent.actor_optimizer.zero_grad()
    return {"actor_loss": actor_loss.detach()}


# Buffer


class Batch(NamedTuple):
    obs: Tensor  # normalised
    action: Tensor  # the expert's


class ReplayBuffer:
    """The paper's data set D: every labelled state so far."""

    def __init__(self) -> None:
        self.obs = np.zeros(0)
        self.action = np.zeros(0)
        self.round_count = 0

    def __len__(self) -> int:
        return len(self.obs)

    def add_round(self, obs: np.ndarray, action: np.ndarray) -> None:
        self.obs = np.concatenate([self.obs, obs]) if self.round_count else obs
        self.action = np.concatenate([self.action, action]) if self.round_count else action
        self.round_count += 1

    def sample(self, batch_size: int, normalizer: Normalizer, device: torch.device) -> Batch:
        indices = torch.randint(len(self), (batch_size,)).numpy()
        obs = normalizer(self.obs.take(indices, axis=0))
        action = torch.from_numpy(self.action.take(indices, axis=0))
        return Batch(obs.to(device), action.to(device))


# Training


@torch.inference_mode()
def select_action(agent: Agent, obs: np.ndarray) -> np.ndarray:
    """The action for one observation: values in [-1, 1], or an index. Call it in eval mode."""
    inputs = agent.normalizer(obs[None]).to(next(agent.actor.parameters()).device)
    output = agent.actor(inputs).cpu().numpy()[0]
    return output.argmax() if agent.discrete else output.clip(-1, 1)


def collect_labeled_states(
    args: Args,
    env: EpisodeRecorder,
    agent: Agent,
    expert: ActionFunction,
    buffer: ReplayBuffer,
    signals: list[int],
) -> dict[str, float]:
    """Add a round of states with the expert's actions. Returns the episodes' mean statistics."""
    round_index = buffer.round_count
    observations = []
    expert_actions = []
    episodes = []
    rng = np.random.default_rng(derive_seed(args, "mixture", round_index))
    agent.actor.eval()
    for index in range(args.transitions_per_round):
        if signals:
            return {}  # a resumed run collects the round again
        if index == 0 or env.done:
            env.reset(seed=derive_seed(args, "train", round_index, index))
        obs = env.observations[-1]
        expert_action = expert(obs)
        observations.append(obs)
        expert_actions.append(expert_action)
        use_expert_action = rng.random() < args.beta**round_index  # always, in round 0
        env.step(expert_action if use_expert_action else select_action(agent, obs))
        if env.done:
            episodes.append(env.get_statistics())
    buffer.add_round(np.array(observations), np.array(expert_actions))
    return average_statistics(episodes)


def train(args: Args) -> dict[str, Any]:
    """Train, or continue `args.resume`, and return the contents of result.json."""
    validate_args(args)
    device = configure_torch(args)
    if args.eval_only:
        return evaluate_checkpoint(args)

    with defer_signals() as signals, ExitStack() as stack:
        env = stack.enter_context(open_env(args))
        probe_env(args, env)
        agent = build_agent(args, env).to(device)
        buffer = ReplayBuffer()
        expert = load_expert(args, env) if args.expert else None
        if not args.resume:
            demo_returns = add_demos(args, env, buffer) if args.demos else []
            evaluate_expert(args, agent, expert, demo_returns, signals)
        if signals:
            return {}

        directory = lock_run_directory(args, stack)
        step, start_time = restore_checkpoint(args, agent, buffer)
        writer = open_writer(args, stack, directory, step, device)

        def save() -> None:
            save_checkpoint(args, directory, agent, buffer, env, step, start_time)

        stack.enter_context(save_on_error(directory, save))
        if args.compile:
            agent.actor.compile(dynamic=False)
        use_bf16 = select_bf16(args, device)
        mode = f"{'bf16' if use_bf16 else 'fp32'}, {'compiled' if args.compile else 'uncompiled'}"
        print(f"{args.env_id} on {device}: {mode}, {args.num_threads} thread(s)", flush=True)
        total_steps = args.rounds * args.gradient_steps
        progress = stack.enter_context(tqdm(total=total_steps, initial=step, mininterval=1))

        for round_index in range(step // args.gradient_steps, args.rounds):
            # Collect, unless the demonstrations or the checkpoint hold this round's labels.
            if expert and buffer.round_count == round_index:
                statistics = collect_labeled_states(args, env, agent, expert, buffer, signals)
                for name, value in statistics.items():
                    writer.add_scalar(f"charts/episodic_{name}", value, step)
                if statistics:
                    progress.set_postfix_str(f"return {statistics['return']:.1f}", refresh=False)
            if signals:
                break

            # Train
            agent.normalizer.fit(buffer.obs)
            agent.label_count = len(buffer)
            agent.actor.train()
            for index in range(step % args.gradient_steps, args.gradient_steps):
                if signals:
                    break
                for group in agent.actor_optimizer.param_groups:
                    if "initial_lr" not in group:  # which a torch scheduler would have added
                        group["lr"] = args.learning_rate * (1 - index / args.gradient_steps)
                batch = buffer.sample(args.batch_size, agent.normalizer, device)
                with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
                    metrics = update_agent(args, agent, batch)
                step += 1
                progress.update()

                if step % 100 == 0:  # not at every step, since it waits for the GPU
                    check_finite(metrics, step)
                if step % 1_000 == 0 or step == total_steps:
                    for name, metric in metrics.items():
                        writer.add_scalar(f"losses/{name}", metric.float().mean().item(), step)
                    writer.add_scalar("charts/SPS", step / (time.perf_counter() - start_time), step)

            if signals or step == total_steps:
                break
            if args.eval_freq and (round_index + 1) % args.eval_freq == 0:
                log_evaluation(args, agent, writer, step, signals)
            if args.save_freq and (round_index + 1) % args.save_freq == 0:
                save()

        save()
        progress.close()
        evaluation = log_evaluation(args, agent, writer, step, signals)
        return write_result(directory, evaluation, step, start_time, signals)


def run_episodes(
    args: Args, policy: ActionFunction, signals: list[int], video: Path | None = None
) -> list[dict[str, float]]:
    """The statistics of episodes from the same initial states each time; none after a signal."""
    episodes = []
    with open_env(args) as env:
        for index in range(args.eval_episodes):
            env.reset(seed=derive_seed(args, "evaluate", index))
            while not env.done:
                if signals:
                    return []
                env.step(policy(env.observations[-1]))
            episodes.append(env.get_statistics())
            if video and index == 0:
                from onefile_rl.extras.video import record_episode

                record_episode(partial(make_env, args), env, video)
    return episodes


def average_statistics(episodes: list[dict[str, float]]) -> dict[str, float]:
    names = {name for episode in episodes for name in episode}
    return {name: float(np.mean([x.get(name, 0) for x in episodes])) for name in sorted(names)}


def evaluate_agent(args: Args, agent: Agent, video: Path, signals: list[int]) -> dict[str, Any]:
    """The learner's return, beside the expert's."""
    policy = partial(select_action, agent.eval())
    episodes = run_episodes(args, policy, signals, video if args.capture_video else None)
    if not episodes:
        return {}
    means = average_statistics(episodes)
    result = {
        "eval_return": means["return"],
        "eval_return_std": float(np.std([episode["return"] for episode in episodes])),
        "expert_return": agent.expert_return,
        "expert_return_std": agent.expert_return_std,
        "expert_labels": agent.label_count,
    }
    if "success" in means:
        result["success_rate"] = means["success"]
    return result


def format_result(result: dict[str, Any]) -> str:
    text = "Return {eval_return:.1f} ± {eval_return_std:.1f} from {expert_labels:,} expert labels"
    if result["expert_return"] is not None:
        text += "; the expert's is {expert_return:.1f} ± {expert_return_std:.1f}"
    return text.format(**result)


# Demonstrations and experts


def add_demos(args: Args, env: EpisodeRecorder, buffer: ReplayBuffer) -> list[float]:
    """Store --demos as round 0, and return the returns of its episodes."""
    with require_package("--demos"):
        from onefile_rl.datasets import load_demonstrations

        base_env = env.get_wrapper_attr("base_env")
        demos = load_demonstrations(str(args.demos), base_env, args.demo_episodes)
    buffer.add_round(demos.obs, demos.action)
    return demos.returns


def evaluate_expert(
    args: Args,
    agent: Agent,
    expert: ActionFunction | None,
    demo_returns: list[float],
    signals: list[int],
) -> None:
    """Record the return to match on `agent`: the expert's, or else the demonstrations'."""
    returns = demo_returns
    if expert and args.eval_episodes > 0:
        returns = [episode["return"] for episode in run_episodes(args, expert, signals)]
    if returns:
        agent.expert_return = float(np.mean(returns))
        agent.expert_return_std = float(np.std(returns))
    if returns and demo_returns:
        demo_return = np.mean(demo_returns)
        if np.mean(returns) < demo_return - abs(demo_return) / 2 - np.std(demo_returns):
            print(
                f"WARNING: the expert returns {agent.expert_return:.1f}, but its demonstrations "
                f"{demo_return:.1f}. Was it made for another version of {args.env_id}?"
            )


def compute_pendulum_action(obs: np.ndarray) -> float:
    """--expert swing-up, for Pendulum-v1: add energy, then balance near the top."""
    cos, sin, velocity = obs
    if cos > 0.85:
        return -10 * math.atan2(sin, cos) - 2 * velocity
    energy = velocity**2 / 30 + cos - 1  # 0 when at rest at the top
    return -10 * energy * velocity


def load_expert(args: Args, env: EpisodeRecorder) -> ActionFunction:
    """--expert as a function, called once so that an invalid action is reported at start-up."""
    source = str(args.expert).replace(".py:", ":")
    base_env = env.get_wrapper_attr("base_env")
    is_function = re.fullmatch(r"\w[\w.]*:\w[\w.]*", source)
    if is_function:
        enable_local_import(args, source)
        try:
            function = pkgutil.resolve_name(source)
        except (ModuleNotFoundError, AttributeError) as error:
            if str(error.name).rpartition(".")[2] not in re.split("[.:]", source):
                raise  # a bug inside the module keeps its traceback
            raise RunError(f"cannot use {source} as an expert: {error}") from error
    elif source == "swing-up" and env.obs_dim == 3:
        function = compute_pendulum_action
    else:
        with require_package(f"--expert {source}"):
            from onefile_rl import experts

            function = experts.load_expert(source, base_env)

    def compute_label(obs: np.ndarray) -> np.ndarray:
        if is_function:  # which takes the env's own form, and may modify it
            obs = gym.spaces.unflatten(base_env.observation_space, obs.copy())
        return convert_expert_action(function(obs), base_env.action_space)

    compute_label(env.observations[-1])
    return compute_label


def convert_expert_action(action: Any, space: Any) -> np.ndarray:
    """From the env's units to the policy's: the inverse of ScaleAction, clipped."""
    with suppress(TypeError, ValueError):
        values = np.asarray(action, float).ravel()
        if isinstance(space, gym.spaces.Discrete):
            if values.item() - space.start in range(space.n):
                return np.array(values.item() - space.start, np.int64)
        elif values.size == space.low.size and np.isfinite(values).all():
            scale = space.high.ravel().astype(float) / 2 - space.low.ravel().astype(float) / 2
            scaled = (values - space.low.ravel() - scale) / np.where(scale > 0, scale, np.inf)
            return scaled.clip(-1, 1).astype(np.float32)
    raise RunError(f"--expert must return one finite action for {space}, not {action!r}")


def run_policy(policy: dict[str, Any], obs: np.ndarray) -> Any:
    """Run the contents of a policy.pt on one observation or a batch. `load_policy` is faster."""
    with require_package("run_policy"):
        from onefile_rl.experts import Policy

    module = Policy(policy)
    is_batch = obs.ndim > 1 and obs[0].size == module.obs_dim
    return module(torch.tensor(obs)).numpy() if is_batch else module.act(obs)


# Observation statistics


class Normalizer:
    """Centres or standardises observations in float64, which resolves tenths even near 1.7e9."""

    def __init__(self, dim: int, mode: str) -> None:
        self.mode = mode
        self.clip = 10.0 if mode == "standardize" else math.inf
        self.mean = np.zeros(dim)
        self.std = np.ones(dim)

    def fit(self, obs: np.ndarray) -> None:
        if self.mode != "off":
            self.mean = obs.mean(0, dtype=float)
        if self.mode == "standardize":
            chunks = np.array_split(obs, len(obs) // 1_000 + 1)  # to avoid a float64 copy of obs
            variance = sum(np.square(chunk - self.mean).sum(0) for chunk in chunks) / len(obs)
            rounding_error = 4 * np.finfo(np.result_type(obs, np.float32)).eps * abs(self.mean)
            # A feature that has never varied says nothing about the action, so it is zeroed.
            is_constant = np.ptp(obs, axis=0) <= rounding_error
            self.std = np.where(is_constant, np.inf, np.sqrt(variance))

    def __call__(self, obs: np.ndarray) -> Tensor:
        normalized = ((obs - self.mean) / self.std).clip(-self.clip, self.clip)
        return torch.from_numpy(normalized.astype(np.float32))

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": torch.tensor(self.mean), "std": torch.tensor(self.std)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.mean = state["mean"].numpy()
        self.std = state["std"].numpy()


# Settings


class RunError(Exception):
    """Invalid input or configuration. `main` prints the message and exits with status 1."""


def validate_args(args: Args) -> None:
    validate_common_args(args)
    check_args(args, "above 0", lambda x: x > 0, "rounds", "transitions_per_round")
    check_args(args, "above 0", lambda x: x > 0, "gradient_steps", "learning_rate")
    check_args(args, "from 0 to 1", lambda x: 0 <= x <= 1, "beta")
    check_args(args, "0 or more", lambda x: x >= 0, "demo_episodes")
    check_args(args, "used with --demos", lambda x: bool(args.demos) or not x, "demo_episodes")
    if not args.expert and args.rounds > 1:
        raise RunError(
            "--rounds above 1 needs --expert: DAgger labels the states that the learner reaches, "
            "and recorded demonstrations cannot"
        )


def check_args(args: Args, description: str, predicate: Callable[[Any], bool], *names: str) -> None:
    for name in names:
        with suppress(TypeError, ValueError, OverflowError):
            if predicate(getattr(args, name)):
                continue
        flag = "--" + name.replace("_", "-")
        raise RunError(f"{flag} must be {description}, not {getattr(args, name)!r}")


def validate_common_args(args: Args) -> None:
    """Check `args`, and convert NumPy scalars and paths, which `weights_only` cannot load."""
    check_args(args, "a JSON object", lambda x: isinstance(json.loads(x), dict), "env_kwargs")
    check_args(args, "from 1 to 8,192", lambda x: 1 <= min(x) <= max(x) <= 8192, "hidden_sizes")
    args.env_kwargs = json.dumps(json.loads(args.env_kwargs), sort_keys=True)
    for field in fields(args):
        kind: Any = str if field.default is None else type(field.default)
        if kind is float:
            check_args(args, "a finite number", math.isfinite, field.name)
        if kind in (int, bool):
            check_args(args, f"of type {kind.__name__}", lambda x: x == int(x), field.name)
        if get_origin(field.type) is Literal:
            choices = get_args(field.type)
            check_args(args, f"one of {choices}", choices.__contains__, field.name)
        if (value := getattr(args, field.name)) is not None:
            setattr(args, field.name, tuple(map(int, value)) if kind is tuple else kind(value))
    check_args(args, "0 or more", lambda x: x >= 0, "seed", "eval_episodes")
    check_args(args, "0 or more", lambda x: x >= 0, "eval_freq", "save_freq")
    check_args(args, "above 0", lambda x: x > 0, "batch_size")
    check_args(args, "from 1 to 1,024", lambda x: 1 <= x <= 1024, "num_threads")
    check_args(args, "used with --resume", lambda x: bool(args.resume) or not x, "eval_only")
    if args.eval_only or args.capture_video:
        check_args(args, "above 0 to evaluate or record", lambda x: x > 0, "eval_episodes")
    for name, stored in read_settings(args.resume).items():
        is_env_setting = name in ("env_id", "env_kwargs") and not args.eval_only
        if name in FIXED_SETTINGS or name == "preset" or is_env_setting:
            check_args(args, f"{stored!r} to resume this run", [stored].__contains__, name)
    if args.capture_video:
        with require_package("--capture-video"):
            from onefile_rl.extras.video import check_rendering

            check_rendering(partial(make_env, args))


@contextmanager
def require_package(feature: str) -> Iterator[None]:
    """Raise a RunError if the package is missing, or if it rejects the user's input."""
    try:
        from onefile_rl.datasets import InputError
    except ModuleNotFoundError as error:
        raise RunError(f"{feature} needs onefile-rl; run `pip install .` in a clone") from error
    try:
        yield
    except InputError as error:
        raise RunError(str(error)) from error


def enable_local_import(args: Args, reference: str) -> None:
    """Let `module:name` be imported from the working directory, but not from a resumed run."""
    if ":" not in reference:
        return
    search_roots = [*sys.path, os.getcwd()] if args.resume else []
    for root in search_roots:
        path = Path(root, *reference.partition(":")[0].split(".")).absolute()
        if Path(str(args.resume)).resolve() in map(Path.resolve, [path, *path.parents]):
            raise RunError(f"{reference} could import code from the run {args.resume}; move it out")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


# Seeds and hardware


def derive_seed(args: Args, stream: str, *index: int) -> int:
    """A seed that is independent of other streams, indices and values of `args.seed`."""
    key = (*stream.encode(), *index)
    return int(np.random.SeedSequence(args.seed, spawn_key=key).generate_state(1)[0])


def configure_torch(args: Args) -> torch.device:
    """Seed the global generators, set the thread count and select the device."""
    torch.manual_seed(derive_seed(args, "torch"))
    np.random.seed(derive_seed(args, "numpy"))
    torch.set_num_threads(args.num_threads)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices += [name for name in ("cuda", "mps") if torch.get_device_module(name).is_available()]
    check_args(args, f"auto or one of {devices}", lambda x: x in ("auto", *devices), "device")
    default = "cuda" if "cuda" in devices else "cpu"
    device = torch.device(default if args.device == "auto" else args.device)
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def select_bf16(args: Args, device: torch.device) -> bool:
    if args.precision != "auto" or device.type == "mps":
        return args.precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "bf16")))  # x86, Arm


def get_available_memory() -> int:
    """The bytes of main memory, or of the container's share, that leave 1 GB free."""
    memory = sys.maxsize
    with suppress(AttributeError, OSError, ValueError):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(memory - 10**9, 10**8)


# Environment

STEP_LIMIT = 100_000  # for an env without a time limit, so that evaluation terminates


class ScaleAction(gym.ActionWrapper):
    """Maps flat actions in [-1, 1] to a Box's bounds, or indices from 0 to a Discrete space."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.action_space
        self.base_env = env
        if isinstance(space, gym.spaces.Discrete):
            self.start = int(space.start)
            self.action_space = gym.spaces.Discrete(space.n)
            return
        if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            expected = "a Box of floats or Discrete"
            raise RunError(f"the action space is {space}, and {ALGORITHM} needs {expected}")
        if not space.is_bounded():
            raise RunError(f"the action space is {space}; give the Box finite bounds")
        self.bounds = space
        self.scale = space.high.astype(float) / 2 - space.low.astype(float) / 2
        self.action_space = gym.spaces.Box(-1, 1, (space.low.size,))

    def action(self, action: np.ndarray) -> np.ndarray | int:
        if isinstance(self.action_space, gym.spaces.Discrete):
            return self.start + int(action)
        scaled = self.bounds.low + self.scale + self.scale * action.reshape(self.bounds.shape)
        return np.asarray(scaled.clip(self.bounds.low, self.bounds.high), self.bounds.dtype)


def make_env(args: Args, **overrides: Any) -> gym.Env:
    """An env with a time limit, flat observations, and actions in the policy's units."""
    enable_local_import(args, args.env_id)
    if os.environ.get("MUJOCO_GL") == "osmesa":
        with suppress(ImportError):  # torch imports triton later, which crashes after OSMesa
            import triton  # noqa: F401
    try:
        env = gym.make(args.env_id, **json.loads(args.env_kwargs) | overrides)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" not in str(error):
            raise  # a bug in the env keeps its traceback
        raise RunError(f"cannot make {args.env_id}: {error}") from error
    if not env.observation_space.is_np_flattenable:
        raise RunError(f"cannot flatten the observation space {env.observation_space}")
    if not (env.spec and env.spec.max_episode_steps):
        gym.logger.warn(f"--env-kwargs has no max_episode_steps; truncating at {STEP_LIMIT} steps")
        env = gym.wrappers.TimeLimit(env, STEP_LIMIT)
    return gym.wrappers.FlattenObservation(ScaleAction(env))


class EpisodeRecorder(gym.Wrapper):
    """Records the current episode, with its last `history_length` observations and infos."""

    def __init__(self, env: gym.Env, history_length: int | None = 1) -> None:
        super().__init__(env)
        self.history_length = history_length
        self.obs_dim = gym.spaces.flatdim(env.observation_space)
        self.action_dim = gym.spaces.flatdim(env.action_space)
        self.dtype = np.uint8 if env.observation_space.dtype == np.uint8 else np.float32

    def record_observation(self, obs: np.ndarray, info: dict[str, Any]) -> None:
        obs = np.array(obs, self.dtype)  # a copy, since an env may reuse its array
        if obs.size != self.obs_dim or not np.isfinite(obs).all():
            raise RunError(f"expected {self.obs_dim} finite values from the env, but got {obs}")
        self.observations.append(obs)
        self.infos.append(dict(info))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.observations: deque[np.ndarray] = deque(maxlen=self.history_length)
        self.infos: deque[dict[str, Any]] = deque(maxlen=self.history_length)
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.episode_seed = seed
        self.done = False
        self.record_observation(obs, info)
        return obs, info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        if math.isnan(action.sum()):
            raise DivergenceError("the policy chose a NaN action; reduce the learning rates")
        obs, raw_reward, self.terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(raw_reward).item())
        if not math.isfinite(reward):
            raise RunError(f"expected a finite reward from the env, but got {reward}")
        self.record_observation(obs, info)
        self.actions.append(action)
        self.rewards.append(reward)
        self.done = bool(self.terminated or truncated)
        return obs, reward, self.terminated, truncated, info

    def get_statistics(self) -> dict[str, float]:
        statistics = {"return": sum(self.rewards), "length": len(self.rewards)}
        match self.infos[-1]:
            case {"episode": {"r": raw_return}}:  # RecordEpisodeStatistics, under a reward wrapper
                statistics["return"] = float(np.asarray(raw_return).item())
        if "is_success" in self.infos[-1]:
            statistics["success"] = float(bool(self.infos[-1]["is_success"]))
        return statistics

    def get_state(self) -> tuple[int | None, Tensor, Tensor]:
        actions = torch.tensor(np.array(self.actions))
        return self.episode_seed, actions, torch.tensor(self.observations[-1])

    def restore_state(self, seed: int, actions: Tensor, obs: Tensor) -> None:
        """Replay the episode from its seed and actions, since a simulator cannot be pickled."""
        self.reset(seed=seed)
        for action in actions.numpy().copy():
            if not self.done:
                self.step(action)
        if self.done or not np.array_equal(self.observations[-1], obs.numpy()):
            print("An env did not replay to its saved state, so it starts a new episode.")
            self.reset(seed=seed + 1)


def open_env(args: Args) -> EpisodeRecorder:
    env = EpisodeRecorder(make_env(args))
    if env.observation_space.dtype == np.float64:
        # float32 would round away small differences between large values.
        env.dtype = np.float64  # type: ignore[assignment]
    return env


def build_agent(args: Args, env: EpisodeRecorder) -> Agent:
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    return Agent(env.obs_dim, env.action_dim, args, discrete)


def probe_env(args: Args, env: EpisodeRecorder) -> None:
    """Try a step, and check that the buffer fits and that evaluation can open another env."""
    env.reset(seed=0)
    env.step(np.zeros(env.action_space.shape or (), env.action_space.dtype))
    env.reset(seed=0)
    row_count = args.rounds * args.transitions_per_round if args.expert else 0
    required = 2 * row_count * env.observations[-1].nbytes  # adding a round copies the buffer
    if required > get_available_memory():
        advice = "lower --rounds or --transitions-per-round"
        raise RunError(f"the buffer needs {required / 1e9:,.1f} GB of memory; {advice}")
    try:
        if args.eval_episodes > 0:
            make_env(args).close()
    except Exception as error:
        raise RunError(f"a second env raised {error!r}; pass --eval-episodes 0") from error


# Run directory and logging


class DivergenceError(RunError):
    """A NaN or infinity in the learner. The last checkpoint is left as it is."""


def check_finite(tensors: dict[str, Tensor], step: int) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            advice = "reduce the learning rates or the reward scale"
            raise DivergenceError(f"{name} is NaN or infinite at step {step}; {advice}")


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect termination signals, and raise the first on exit. A second Ctrl-C raises at once."""
    received: list[int] = []

    def handle_signal(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        for number in signal.Signals if current_thread() is main_thread() else []:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as SIGHUP under nohup
            if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and not is_ignored:
                stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield received
    if received:
        signal.raise_signal(received[0])


def lock_run_directory(args: Args, stack: ExitStack) -> Path:
    """Create or reopen the run directory, and exclude other processes until `stack` exits."""
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}"
    name = re.sub(r"[^\w.-]", "-", f"{name}-{uuid.uuid4().hex[:6]}")
    directory = Path(args.run_dir or args.resume or Path("runs", name))
    in_place = args.resume and directory.resolve() == Path(args.resume).resolve()
    if not in_place and any(path.name != ".lock" for path in directory.glob("*")):
        raise RunError(f"{directory} is in use; pass --resume or another --run-dir")
    try:
        stack.enter_context(filelock.FileLock(directory / ".lock", blocking=False))
    except filelock.Timeout as error:
        raise RunError(f"{directory} is in use by another process") from error
    except OSError as error:
        raise RunError(f"cannot write to {directory}: {error}") from error
    return directory


@contextmanager
def save_on_error(directory: Path, save: Callable[[], None]) -> Iterator[None]:
    """Make `directory` resumable from the start, and save again if the run raises."""
    if not (directory / "checkpoint.pt").exists():
        save()
    try:
        yield
    except BaseException as error:
        if not isinstance(error, DivergenceError):
            with suppress(RunError, OSError):  # the original exception is the one to report
                save()
                print(f"Saved. Continue with --resume {directory}", flush=True)
        raise


def open_writer(
    args: Args, stack: ExitStack, directory: Path, step: int, device: torch.device
) -> SummaryWriter:
    """Open the logs of a run that is at `step`, and write config.json."""
    # purge_step discards the events that a killed run logged after its last checkpoint.
    if args.track:
        with require_package("--track"):
            from onefile_rl.extras.tracking import TrackingWriter

            writer: SummaryWriter = TrackingWriter(directory, step + 1, asdict(args))
    else:
        writer = SummaryWriter(directory, purge_step=step + 1)
    stack.enter_context(writer)
    config: dict[str, Any] = asdict(args) | {"changes": []}
    with suppress(OSError, ValueError, KeyError):
        config["changes"] = json.loads((directory / "config.json").read_text())["changes"]
    if changed := {k: x for k, x in read_settings(args.resume).items() if x != config[k]}:
        config["changes"].append({"step": step} | changed)  # the values that held until `step`
    config["versions"] = {name: version(name) for name in ("torch", "gymnasium", "mujoco", "numpy")}
    cpu_name = torch.cpu.get_capabilities().get("cpu_name")
    config["hardware"] = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name
    (directory / "result.json").unlink(missing_ok=True)  # it describes an earlier step
    write_atomically(directory / "config.json", config)
    return writer


def log_evaluation(
    args: Args, agent: Agent, writer: SummaryWriter, step: int, signals: list[int]
) -> dict[str, Any]:
    """Evaluate without affecting training. The result is empty if a signal interrupts it."""
    if args.eval_episodes == 0:
        return {}
    video = Path(writer.log_dir, "videos", f"step-{step}.mp4")
    with torch.random.fork_rng(devices=[]):  # on the CPU, which is faster for one observation
        result = evaluate_agent(args, copy.deepcopy(agent).cpu(), video, signals)
    for name, value in result.items():
        if isinstance(value, int | float):
            writer.add_scalar(f"eval/{name.replace('eval_', 'episodic_')}", value, step)
    return result


def write_result(
    directory: Path, evaluation: dict[str, Any], step: int, start_time: float, signals: list[int]
) -> dict[str, Any]:
    """Write result.json, unless a signal has stopped the run."""
    if signals:
        print(f"Stopped and saved. Continue with --resume {directory}", flush=True)
        return {}
    seconds = time.perf_counter() - start_time
    timing = {"step": step, "wall_seconds": seconds, "steps_per_second": step / seconds}
    write_atomically(directory / "result.json", evaluation | timing)
    print(format_result(evaluation) if evaluation else "Evaluation is disabled.")
    print(f"Results are in {directory}")
    return evaluation | timing


# Checkpoints

FORMAT_VERSION = 5  # of checkpoint.pt; policy.pt has format 1


def write_atomically(path: Path, content: dict[str, Any]) -> None:
    """Write a .json or .pt file under a temporary name, and then rename it to `path`."""
    temporary_path = path.with_name(path.name + ".partial")
    try:
        with temporary_path.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode() + b"\n")
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        temporary_path.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}: {error.__context__ or error}") from error


def get_attributes(owner: Any) -> dict[str, Any]:
    """What `nn.Module.state_dict` omits: arrays, counters, torch.optim optimisers and the like."""
    state = {}
    for name in sorted(vars(owner).keys() - vars(nn.Module()).keys()):
        value = getattr(owner, name)
        try:
            if isinstance(value, np.ndarray):
                is_column = isinstance(owner, Sized) and len(value) == len(vars(owner)["obs"])
                state[name] = torch.from_numpy(value[: len(owner)] if is_column else value)
            elif hasattr(value, "state_dict") or not callable(value):
                value = value.item() if isinstance(value, np.generic) else value
                state[name] = value.state_dict() if hasattr(value, "state_dict") else value
                torch.save(state[name], file := io.BytesIO())
                torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception as error:
            advice = "use arrays, tensors or plain values, or give it a state_dict"
            raise RunError(f"cannot save {type(owner).__name__}.{name}; {advice}") from error
    return state


def set_attributes(owner: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        current: Any = getattr(owner, name, None)
        if hasattr(current, "load_state_dict"):
            current.load_state_dict(copy.deepcopy(value))
        elif isinstance(current, np.ndarray) and len(value) <= len(current):
            current[: len(value)] = value.numpy()  # a buffer saves only the rows in use
        elif isinstance(current, np.ndarray):
            setattr(owner, name, value.numpy().copy())
        elif isinstance(current, Tensor):
            current.data = value.to(current.device, copy=True)
        else:
            setattr(owner, name, copy.deepcopy(value))


def get_rng_state() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    cuda_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {"torch": torch.get_rng_state(), "numpy": numpy_state, "cuda": cuda_state}


def set_rng_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


def save_checkpoint(
    args: Args,
    directory: Path,
    agent: Agent,
    buffer: ReplayBuffer,
    env: EpisodeRecorder,
    step: int,
    start_time: float,
) -> None:
    """Write all that an exact resume needs, and the policy alone."""
    attributes = get_attributes(agent)
    agent = copy.deepcopy(agent).cpu()
    check_finite(agent.state_dict(), step)
    checkpoint = {
        "algorithm": ALGORITHM,
        "format_version": FORMAT_VERSION,
        "settings": asdict(args),
        "step": step,
        "wall_seconds": time.perf_counter() - start_time,
        "agent": agent.state_dict(),
        "agent_attributes": attributes,
        "buffer": get_attributes(buffer),
        "envs": [],  # every round starts a new episode
        "rng": get_rng_state(),
    }
    write_atomically(directory / "checkpoint.pt", checkpoint)
    write_atomically(directory / "policy.pt", export_policy(args, agent, env))


def restore_checkpoint(args: Args, agent: Agent, buffer: ReplayBuffer) -> tuple[int, float]:
    """Load --resume, if any. Returns the step, and a start time that counts the time so far."""
    get_attributes(agent)  # raises now if an attribute cannot be saved
    if not args.resume:
        return 0, time.perf_counter()
    checkpoint = load_agent(args, agent)
    set_attributes(buffer, checkpoint["buffer"])
    description = f"at least the checkpoint's {buffer.round_count}"
    check_args(args, description, lambda x: x >= buffer.round_count, "rounds")
    set_rng_state(checkpoint["rng"])
    return checkpoint["step"], time.perf_counter() - checkpoint["wall_seconds"]


def export_policy(args: Args, agent: Agent, env: gym.Env) -> dict[str, Any]:
    """The contents of policy.pt, which can be evaluated without this script."""
    layers = agent.actor if isinstance(agent.actor, nn.Sequential) else [agent.actor]
    normalizer = agent.normalizer
    needs_float64 = (abs(normalizer.mean) > 1_000 * normalizer.std).any()
    dtype = torch.float64 if needs_float64 else torch.float32
    policy = {
        "algorithm": ALGORITHM,
        "format_version": 1,
        "env_id": args.env_id,
        "env_kwargs": args.env_kwargs,
        "obs_mean": torch.tensor(normalizer.mean, dtype=dtype),
        "obs_std": torch.tensor(normalizer.std, dtype=dtype),
        "obs_clip": normalizer.clip,
        "context": torch.zeros(0),
        "layers": [(type(layer).__name__, dict(layer.state_dict())) for layer in layers],
    }
    space = env.get_wrapper_attr("base_env").action_space
    if agent.discrete:
        return policy | {"output": "argmax", "action_start": int(space.start)}
    bounds = {"action_low": torch.tensor(space.low), "action_high": torch.tensor(space.high)}
    return policy | {"output": "clip"} | bounds


def read_checkpoint(directory: str) -> dict[str, Any]:
    """The checkpoint in `directory`, memory-mapped and in the current format."""
    path = Path(directory, "checkpoint.pt")
    if not path.is_file():
        raise RunError(f"--resume needs a run directory, but there is no {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        algorithm, number, _ = itemgetter("algorithm", "format_version", "settings")(checkpoint)
    except Exception as error:
        raise RunError(f"{path} is damaged, or is not a checkpoint of this project") from error
    if algorithm != ALGORITHM or number > FORMAT_VERSION:
        raise RunError(f"{path} needs a {algorithm}.py that reads format {number}")
    if number < FORMAT_VERSION:
        with require_package(f"a format {number} checkpoint"):
            from onefile_rl.migrations import migrate_checkpoint
        return migrate_checkpoint(checkpoint)
    return checkpoint


def read_settings(directory: str | None) -> dict[str, Any]:
    """The settings of the run in `directory`, if any, without those that only locate it."""
    settings = read_checkpoint(directory)["settings"] if directory else {}
    names = {field.name for field in fields(Args)} - {"run_dir", "resume"}
    return {name: value for name, value in settings.items() if name in names}


def load_agent(args: Args, agent: Agent) -> dict[str, Any]:
    """Load the checkpoint of --resume into `agent`, and return the checkpoint."""
    checkpoint = read_checkpoint(str(args.resume))
    try:
        agent.load_state_dict(checkpoint["agent"])
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise RunError(f"{args.resume} does not fit this env and network: {reason}") from error
    set_attributes(agent, checkpoint["agent_attributes"])
    return checkpoint


def evaluate_checkpoint(args: Args) -> dict[str, Any]:
    with open_env(args) as env:
        agent = build_agent(args, env)
    step = load_agent(args, agent)["step"]
    directory = Path(str(args.resume))
    result = evaluate_agent(args, agent, directory / "videos" / "eval.mp4", []) | {"step": step}
    write_atomically(directory / "eval.json", result)
    print(f"{format_result(result)}\nResults are in {directory / 'eval.json'}")
    return result


# Command line


def normalize_argv(argv: list[str]) -> list[str]:
    """Rewrite what W&B sweeps pass and tyro rejects: --count=1e+06, --switch=False and [8, 8]."""
    types = {f"--{field.name.replace('_', '-')}": field.type for field in fields(Args)}
    words = [part for x in argv for part in (x.split("=", 1) if x.startswith("--") else [x])]
    normalized: list[str] = []
    for previous, word in pairwise(["", *words]):
        flag = previous.replace("_", "-")
        if types.get(flag) is bool and word.lower() in ("true", "false"):
            normalized[-1] = flag if word.lower() == "true" else f"--no-{flag[2:]}"
        elif types.get(flag) is int and re.fullmatch(r"\d+(\.\d*|(\.\d*)?[eE]\+?\d+)", word):
            normalized.append(f"{float(word):.15g}")
        elif types.get(flag) == tuple[int, ...]:
            normalized += word.strip("[]").replace(",", " ").split()
        else:
            normalized.append(word)
    return normalized


def main() -> None:
    argv = normalize_argv(sys.argv[1:])
    flags = [word.replace("_", "-") for word in argv if word.startswith("--")]
    names = [flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in flags]
    try:
        parsed = tyro.cli(Args, args=argv)
        # Only the flags that were passed, since the other settings' defaults depend on them.
        train(Args(**{name: getattr(parsed, name) for name in names if name}))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
