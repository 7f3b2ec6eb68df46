# /// script
# requires-python = ">=3.14"
# dependencies = ["gymnasium[mujoco]>=1.4", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#                 "tqdm>=4.70", "tyro>=1.0"]
# ///
"""Memory Augmented Policy Optimization (MAPO): policy gradients that remember their successes.

A task is a set of problems, such as questions. The policy writes a program for one, token by token,
and learns only whether its answer was right. Each problem keeps a memory of its rewarded programs.
The expected reward splits into a sum inside that memory and an expectation outside it, so a rare
success is never lost. From Liang et al., "Memory Augmented Policy Optimization for Program
Synthesis and Semantic Parsing", https://arxiv.org/abs/1807.02322. A step is one update.

    python algos/mapo.py
    python algos/mapo.py --env-id Taxi-v4
    python algos/mapo.py --env-id onefile_rl.tasks:WikiTables-v0
    python algos/mapo.py --ask medals.csv "which nation won the most gold?"

Differences from the paper and its code:

- A sample from outside the memory has weight 1 unless clipping is active. The authors' code weights
  it by the outside's probability, which its acceptance has counted already, and so is biased.
- The memory's expected reward is a baseline, for lower variance; their runs have none (--baseline).
- A memory keeps only its likeliest programs, which bounds the cost of scoring it (--memory-size).
- Programs with very small weights are dropped at random, without bias, for speed (--min-weight).
- In a gymnasium env only a problem's best known return is rewarded, since the expected return
  barely separates a short route from a long one (--reward-mode).
- The warm start is a breadth-first search, which finds in minutes what took them 500M rollouts.
- The decoder reads a variable by its number and scores it by its key, and its attention is not fed
  back, so that attention runs once for a whole memory.
- A token's score includes its links to the attended words, and whether it has been used.
- Evaluation uses a running average of the weights, not the checkpoint that was best on dev.
- A batch holds problems of similar length, for speed.
- There is no entropy term and no gradient clipping.
"""

import copy
import hashlib
import io
import json
import math
import operator
import os
import random
import re
import signal
import struct
import sys
import time
import uuid
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from importlib.metadata import version
from itertools import batched, chain, count, groupby, islice, pairwise, product
from operator import itemgetter
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, Literal, NamedTuple, Protocol, Self, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "mapo"
# Settings that --resume cannot change, in addition to env_id and env_kwargs.
FIXED_SETTINGS = ("hidden_sizes", "bloom_capacity", "bloom_error_rate", "disjoint_splits")

Program = tuple[int, ...]


@dataclass(kw_only=True)
class Args:
    """Train MAPO on a deterministic task with discrete actions."""

    objective: Literal["mapo", "reinforce", "mml", "hard-em", "iml"] = "mapo"  # see docs/mapo.md
    clip: float = 0.1  # alpha, the minimum weight of a non-empty memory; 0 disables clipping
    baseline: bool = True  # subtract the memory's expected reward, unless --reward-mode is best
    inside_samples: int = 3  # a memory of up to so many programs is enumerated, a larger sampled
    memory_size: int = 0  # likeliest programs kept per problem; 0 is the task's default, or 50
    min_weight: float = 0.05  # smaller weights, relative to the largest, are rounded stochastically
    reward_mode: Literal["auto", "raw", "best"] = "auto"  # best: 1 for the best known reward, or 0

    explore: bool = True  # --no-explore is --no-warm-start with --no-exploring-rollouts
    warm_start: bool = True  # fill the memory by breadth-first search before training
    exploring_rollouts: bool = True  # one rollout per problem and update that is never a repeat
    search_steps: int = 10_000  # states that the warm start may reach per problem
    bloom_capacity: int = 2_000_000  # exhausted prefixes that the Bloom filter is sized for
    bloom_error_rate: float = 1e-6  # its false positive rate at that capacity

    batch_size: int = 25  # problems per update
    learning_rate: float = 1e-3  # learning rate of Adam
    hidden_sizes: tuple[int, ...] = (160,)  # the width, once for each layer of the LSTMs
    dropout: float = 0.2  # dropout probability, in updates only
    beam_size: int = 5  # programs that evaluation keeps at each token

    env_id: str = "Arithmetic-v0"  # that task, a gymnasium id, or module:Env-v0
    env_kwargs: str = "{}"  # keyword arguments of gym.make, as a JSON object
    disjoint_splits: bool = True  # split generated problems by the policy's input, not by seed
    total_updates: int = 0  # the budget; 0 is the task's default, or 1,000
    seed: int = 1  # seeds the weights, the order of problems and every sample

    num_actors: int = 0  # Ray actors that sample, each for its own problems; 0 needs no Ray
    sync_every: int = 10  # updates between sending the weights to the actors
    ray_address: str | None = None  # address of a Ray cluster (default: start one on this machine)

    exp_name: str = ALGORITHM  # part of the run directory's name
    run_dir: str | None = None  # a new or empty output directory (default: under runs/)
    resume: str | None = None  # a run directory to continue; its settings become the defaults
    eval_only: bool = False  # with --resume: evaluate, write eval.json and change nothing else
    ask: tuple[str, ...] = ()  # TABLE QUESTION: answer with the shipped policy, or --resume's
    eval_split: Literal["dev", "test"] = "dev"  # the problems to evaluate on
    eval_freq: int = 2_500  # updates between evaluations; 0 evaluates only at the end
    eval_episodes: int = 100_000  # maximum problems per evaluation; 0 disables evaluation
    save_freq: int = 1_000  # updates between checkpoints; 0 saves only at the start and the end
    capture_video: bool = False  # record one episode of each evaluation of a gymnasium env
    track: bool = False  # log to Weights & Biases as well

    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto selects CUDA when it is available
    num_threads: int = 1  # CPU threads for torch
    precision: Literal["auto", "fp32", "bf16"] = "fp32"  # auto selects bf16 where it is native
    compile: bool = False  # not available, since every batch has different shapes

    def __new__(cls, **explicit: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["explicit_fields"] = set(explicit)
        return args

    def __post_init__(self) -> None:
        """Fields that were not passed take the resumed run's values."""
        defaults = read_settings(self.resume)
        for name in defaults.keys() - vars(self)["explicit_fields"]:
            setattr(self, name, defaults[name])


# The task protocol


class State(Protocol):
    """A program so far. Tokens are numbered: the task's own, its variables, then the problem's."""

    valid: list[int]  # the tokens that may come next; empty at the end
    seen: Any  # the policy's observation: a flat sequence of numbers
    binds: int  # the variable that the last token has defined, or -1

    def then(self, token: int) -> State:
        """The next state. This one is not modified."""


class Problem(Protocol):
    def features(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of its L words (L, w), its K own tokens (K, k), and the links between them (K, L, f)."""

    def start(self) -> Any:
        """The State of the empty program."""

    def reward(self, state: Any) -> float:
        """Above 0 for a success, which only an ended program can be."""

    def promising(self, state: Any) -> list[int]:
        """The valid tokens that the warm start should try."""

    def show(self, state: Any) -> dict[str, Any] | None:
        """An ended program and its answer, for the predictions file; None for a dead end."""


class Task(Protocol):
    """docs/mapo.md lists the optional members."""

    num_tokens: int
    num_variables: int

    def problems(self, split: str) -> Sequence[Problem]:
        """The problems of "train", "dev" or "test"."""


# Networks. B is problems, L words, K a problem's own tokens, N decoding steps and H the width.


class Features(NamedTuple):
    words: Tensor  # (words of all problems, w)
    word_mask: Tensor  # (B, L): False in the padding
    keys: Tensor  # (own tokens of all problems, k)
    key_mask: Tensor  # (B, K)
    links: Tensor  # (B, K, L, f)


class Encoding(NamedTuple):
    word_mask: Tensor  # (B, L)
    embeddings: Tensor  # (B, 1 + tokens, H): the decoder's inputs, after a zero for "no token"
    word_keys: Sequence[Tensor]  # B of (H, L)
    word_values: Sequence[Tensor]  # B of (L, H + K * f): a word's encoding, and its links
    token_keys: Sequence[Tensor]  # B of (H + f, K): an own token's key, and its strongest links


class DecoderState(NamedTuple):
    lstm: list[Tensor]  # (N, 2 * H) for each layer: the hidden state, then the cell
    used: Tensor  # (N, tokens): True for those that the program contains
    variable_indices: Tensor  # (N, variables): into variable_keys; 0 until a variable is defined
    variable_keys: Tensor  # (1 + definitions, H): zeros, then the output at each definition


class Steps(NamedTuple):
    """N program prefixes, sorted by row. They form trees, so a shared prefix is decoded once."""

    row: Tensor  # (N,): the problem's row in the batch
    previous: Tensor  # (N,): the prefix's last token, or -1
    seen: Tensor  # (N, s)
    binds: Tensor  # (N,)
    valid: Tensor  # (N, tokens)
    row_sizes: dict[int, int]  # the number of steps of each row that has any
    level_order: Tensor  # (N,): sorts the steps by depth
    level_parents: list[Tensor]  # indices into the previous level; at first, into the DecoderState


class Policy(nn.Module):
    """An LSTM encoder of the problem's words, and a decoder that points into a memory of keys."""

    def __init__(self, sizes: dict[str, int], args: Args) -> None:
        super().__init__()
        width = args.hidden_sizes[0]
        layer_count = len(args.hidden_sizes)
        self.sizes = sizes
        self.dropout = nn.Dropout(args.dropout)
        # Encoder
        self.word = nn.Linear(sizes["word"] + sizes["link"], width)
        self.forwards = nn.LSTM(width, width, layer_count, batch_first=True)
        self.backwards = nn.LSTM(width, width, layer_count, batch_first=True)
        self.decoder = nn.LSTM(width, width, layer_count)  # its weights are used by step_lstm
        self.summary = nn.Linear(width, width)
        # Keys of the task's tokens and variables, and of a problem's own tokens
        self.shared_keys = nn.Parameter(0.3 * torch.randn(sizes["shared"], width))
        self.key = nn.Linear(sizes["key"], width)
        self.linked = nn.Linear(sizes["link"] * width, width)
        # The decoder's input, attention and output
        self.seen = nn.Linear(sizes["seen"], width)
        self.query = nn.Linear(width, width)
        self.output = nn.Linear(2 * width, width)
        self.gates = nn.Linear(width, 2 * sizes["link"] + 1)

    @property
    def device(self) -> torch.device:
        return self.shared_keys.device

    def encode(self, features: Features) -> tuple[Encoding, DecoderState]:
        """The problems' encoding, and the decoder's initial state for each."""
        word_mask = features.word_mask
        links = features.links
        inputs = torch.cat([features.words, remove_padding(links.amax(1), word_mask)], 1)
        inputs = add_padding(self.dropout(self.word(inputs)), word_mask)  # (B, L, H)
        forwards, _ = self.forwards(inputs)
        backwards, _ = self.backwards(reverse_words(inputs, word_mask))
        backwards = reverse_words(backwards, word_mask)
        words = self.dropout(inputs + forwards + backwards)
        final = forwards[torch.arange(len(words)), word_mask.sum(1) - 1] + backwards[:, 0]

        # A problem's own token is keyed by its features, and by the words that link to it.
        link_shares = links / links.sum(2, keepdim=True).clamp(min=1)
        linked_words = torch.einsum("bklf,blh->bkfh", link_shares, words).flatten(2)
        linked_words = remove_padding(linked_words, features.key_mask)
        keys = self.dropout(self.key(features.keys) + self.linked(linked_words))
        keys = add_padding(keys, features.key_mask)  # (B, K, H)
        all_keys = torch.cat([self.shared_keys.expand(len(keys), -1, -1), keys], 1)

        encoding = Encoding(
            word_mask=word_mask,
            embeddings=F.pad(all_keys, (0, 0, 1, 0)),
            word_keys=words.mT.unbind(),
            word_values=torch.cat([words, links.transpose(1, 2).flatten(2)], 2).unbind(),
            token_keys=torch.cat([keys, links.amax(2)], 2).mT.unbind(),
        )
        state = DecoderState(
            lstm=[self.summary(final).tanh().repeat(1, 2)] * self.decoder.num_layers,
            used=word_mask.new_zeros(all_keys.shape[:2]),
            variable_indices=word_mask.new_zeros(len(keys), self.sizes["variables"]).long(),
            variable_keys=torch.zeros_like(final[:1]),
        )
        return encoding, state

    def decode(
        self, encoding: Encoding, state: DecoderState, steps: Steps
    ) -> tuple[Tensor, DecoderState]:
        """log pi of the token that follows each prefix, (N, tokens), and each prefix's state."""
        _, embedding_count, width = encoding.embeddings.shape
        scale = width**-0.5

        # The LSTM reads the previous token's key and the state's observation.
        indices = steps.row * embedding_count + steps.previous + 1
        hidden = encoding.embeddings.flatten(0, 1).index_select(0, indices) + self.seen(steps.seen)
        lstm = []
        for weights, initial in zip(self.decoder.all_weights, state.lstm, strict=True):
            input_weight, hidden_weight, input_bias, hidden_bias = weights
            inputs = F.linear(hidden, input_weight, input_bias + hidden_bias)
            lstm.append(scan_trees(partial(step_lstm, hidden_weight), initial, inputs, steps))
            hidden = lstm[-1][:, :width]

        # Attention over the words
        scores = scale * multiply_by_row(self.query(hidden), encoding.word_keys, steps)
        attention = scores.masked_fill(~encoding.word_mask[steps.row], -math.inf).softmax(1)
        attended = multiply_by_row(attention, encoding.word_values, steps)
        attended_words, attended_links = attended.tensor_split([width], 1)
        output = self.dropout(self.output(torch.cat([hidden, attended_words], 1)).tanh())
        query = 3 * scale * output
        gates = self.gates(output)
        attended_link_gate, global_link_gate, reuse_gate = gates.split(self.sizes["link"], 1)

        # The task's tokens and the variables, whose keys include the output that defined them
        is_definition = steps.binds >= 0
        new_indices = len(state.variable_keys) - 1 + is_definition.cumsum(0)
        new_indices = encode_one_hot(steps.binds, self.sizes["variables"]) * new_indices[:, None]
        variable_indices = scan_trees(torch.maximum, state.variable_indices, new_indices, steps)
        variable_keys = torch.cat([state.variable_keys, output[is_definition]])
        first_variable = self.sizes["shared"] - self.sizes["variables"]
        step, variable = steps.valid[:, first_variable : self.sizes["shared"]].nonzero().T
        products = (query[step] * variable_keys[variable_indices[step, variable]]).sum(1)
        shared_logits = (query @ self.shared_keys.T).float()
        shared_logits[step, first_variable + variable] += products

        # The problem's own tokens, by their keys and by their links to all and to attended words
        own_query = torch.cat([query, global_link_gate], 1)
        own_logits = multiply_by_row(own_query, encoding.token_keys, steps)
        attended_links = attended_links.unflatten(1, (-1, self.sizes["link"]))  # (N, K, f)
        own_logits = own_logits + (attended_links * (1 + attended_link_gate[:, None])).sum(2)

        previous = encode_one_hot(steps.previous, embedding_count - 1)
        used = scan_trees(torch.logical_or, state.used, previous, steps)
        logits = torch.cat([shared_logits, own_logits], 1) + reuse_gate * used
        log_probs = logits.masked_fill(~steps.valid, -math.inf).log_softmax(1)
        return log_probs, DecoderState(lstm, used, variable_indices, variable_keys)


def step_lstm(hidden_weight: Tensor, projected_inputs: Tensor, state: Tensor) -> Tensor:
    """nn.LSTM's recurrence, for inputs that have been projected for all steps at once."""
    hidden, cell = state.chunk(2, 1)
    gates = torch.addmm(projected_inputs, hidden, hidden_weight.T)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return torch.cat([output_gate.sigmoid() * cell.tanh(), cell], 1)


def scan_trees(
    function: Callable[[Tensor, Tensor], Tensor], state: Tensor, inputs: Tensor, steps: Steps
) -> Tensor:
    """state[i] = function(inputs[i], state[parent of i]) for every step i, a level at a time."""
    if len(steps.level_parents) == 1:
        return function(inputs, state.index_select(0, steps.level_parents[0]))
    levels = inputs.index_select(0, steps.level_order).split(list(map(len, steps.level_parents)))
    states = []
    for level_inputs, parents in zip(levels, steps.level_parents, strict=True):
        state = function(level_inputs, state.index_select(0, parents))
        states.append(state)
    return torch.cat(states).index_select(0, steps.level_order.argsort())


def multiply_by_row(vectors: Tensor, matrices: Sequence[Tensor], steps: Steps) -> Tensor:
    """vectors[i] @ matrices[steps.row[i]], without copying a matrix for each vector."""
    groups = zip(steps.row_sizes, vectors.split(list(steps.row_sizes.values())), strict=True)
    return torch.cat([group.mm(matrices[row]) for row, group in groups])


def reverse_words(words: Tensor, mask: Tensor) -> Tensor:
    """Reverse each row of (B, L, H), and leave its padding last."""
    indices = torch.arange(mask.numel(), device=mask.device).view_as(mask)
    sources = (mask.sum(1, keepdim=True) - 1 - indices) % mask.shape[1] + indices[:, :1]
    return words.flatten(0, 1).index_select(0, sources.flatten()).view_as(words)


def add_padding(values: Tensor, mask: Tensor) -> Tensor:
    padded = values.new_zeros(*mask.shape, values.shape[1])
    padded[mask] = values
    return padded


def remove_padding(padded: Tensor, mask: Tensor) -> Tensor:
    return padded.flatten(0, 1).index_select(0, mask.flatten().nonzero().flatten())


def encode_one_hot(indices: Tensor, size: int) -> Tensor:
    """(N,) -> (N, size). An index of -1 gives a row of False."""
    return indices[:, None] == torch.arange(size, device=indices.device)


class Agent(nn.Module):
    """All learned state."""

    def __init__(self, sizes: dict[str, int], args: Args) -> None:
        super().__init__()
        self.actor = Policy(sizes, args)
        self.average = copy.deepcopy(self.actor).requires_grad_(False).eval()  # for evaluation
        self.actor_optimizer = torch.optim.Adam(
            self.actor.parameters(), args.learning_rate, fused=True
        )


# Objectives. Each returns the weights w of sum(w * log pi(program)), whose gradient is followed.


def compute_inside_weights(probabilities: Tensor, sample_count: int) -> Tensor:
    """An expectation: exact for up to `sample_count` programs, or else from so many samples."""
    if len(probabilities) <= sample_count:
        return probabilities
    samples = torch.multinomial(probabilities, sample_count, replacement=True)
    return samples.bincount(minlength=len(probabilities)) / sample_count


def compute_mapo_weights(
    args: Args, log_prob: Tensor, reward: Tensor, outside_reward: float | None
) -> tuple[Tensor, float]:
    """The weights of a memory's programs, and of one sample from the policy (MAPO, Algorithm 2).

    With p the memory's probability, the gradient is
    p E_inside[R grad log pi] + (1 - p) E_outside[R grad log pi], and clipping raises p to alpha.
    `outside_reward` is the sample's reward, or None if it was rejected for being in the memory.
    Acceptance has probability 1 - p, which is already the weight that the outside should have.
    """
    p = min(log_prob.exp().sum().item(), 1.0)
    clipped_p = max(p, args.clip) if len(log_prob) else 0.0
    # In `best` mode most long episodes fail, and a baseline would penalise their correct steps too.
    uses_baseline = args.baseline and args.reward_mode != "best"
    baseline = (log_prob.exp() @ reward).item() if uses_baseline else 0.0
    expectation = compute_inside_weights(log_prob.softmax(0), args.inside_samples)
    inside = clipped_p * expectation * (reward - baseline)
    if outside_reward is None:
        return inside, 0.0
    outside_scale = (1 - clipped_p) / (1 - p) if clipped_p > p else 1.0
    return inside, outside_scale * (outside_reward - baseline)


def compute_likelihood_weights(args: Args, log_prob: Tensor, reward: Tensor) -> Tensor:
    """The objectives that only imitate the memory: MML, hard EM and iterative ML."""
    score = log_prob + reward.log()
    if args.objective == "hard-em" and len(score):
        return F.one_hot(score.argmax(), len(score)).float()
    if args.objective == "iml":
        score = torch.zeros_like(score)
    return compute_inside_weights(score.softmax(0), args.inside_samples)


def compute_reinforce_weights(args: Args, reward: Tensor) -> Tensor:
    """One sample for each problem. Its baseline is the mean reward of the other problems."""
    others_mean = (reward.sum() - reward) / max(len(reward) - 1, 1)
    return reward - others_mean if args.baseline else reward


def round_small_weights(weights: Tensor, min_weight: float) -> Tensor:
    """Round weights below min_weight * the largest to that or to 0, keeping their expectations."""
    threshold = min_weight * weights.abs().max()
    rounded = threshold * weights.sign() * (threshold * torch.rand_like(weights) < weights.abs())
    return torch.where(weights.abs() < threshold, rounded, weights)


def compute_log_likelihood(
    policy: Policy, encoding: Encoding, state: DecoderState, programs: Programs
) -> Tensor:
    """log pi of each program, (P,)."""
    log_probs, _ = policy.decode(encoding, state, programs.steps)
    return log_probs[programs.step_indices, programs.tokens].where(programs.mask, 0).sum(1)


# Update


class Batch(NamedTuple):
    features: Features
    programs: Programs
    weights: Tensor  # (P,): constants, since the policy gradient differentiates only log pi


def update_agent(args: Args, agent: Agent, batch: Batch, step: int) -> dict[str, Tensor]:
    """The learner's gradient step. Returns the metrics to log."""
    device = batch.weights.device
    with torch.autocast(device.type, torch.bfloat16, enabled=select_bf16(args, device)):
        encoding, state = agent.actor.encode(batch.features)
        log_prob = compute_log_likelihood(agent.actor, encoding, state, batch.programs)
    actor_loss = -(batch.weights * log_prob).sum() / args.batch_size
    actor_loss.backward()
    agent.actor_optimizer.step()
    agent.actor_optimizer.zero_grad()

    # The average covers about the last tenth of training, and at most 500 updates.
    update_target(agent.average, agent.actor, tau=max(10 / (step + 10), 0.002))
    return {"actor_loss": actor_loss.detach()}


@torch.no_grad()
def update_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak-average the parameters, and copy buffers such as batch norm's statistics."""
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.add_(tau * (new - old))
    for old_buffer, new_buffer in zip(target.buffers(), source.buffers(), strict=True):
        old_buffer.copy_(new_buffer)


# Memory


class Observation(NamedTuple):
    """What the policy reads from a State."""

    valid: list[int]
    seen: np.ndarray
    binds: int


class Trace(NamedTuple):
    """An ended program with all that scoring it needs, so that it is not executed again."""

    tokens: Program
    observations: tuple[Observation, ...]  # before each token, and after the last
    reward: float


class Rollout(NamedTuple):
    """A program that is being written."""

    row: int  # the problem's row in the batch
    parent: int  # the row of the decoder's state that this continues
    state: State
    tokens: Program
    observations: tuple[Observation, ...]
    matches: list[Trace]  # the known programs that start with `tokens`

    @classmethod
    def start(cls, row: int, problem: Problem, known: Iterable[Trace] = ()) -> Rollout:
        return cls(row, row, problem.start(), (), (), list(known)).append_observation()

    def append_token(self, token: int, parent: int = -1) -> Rollout:
        matches = [trace for trace in self.matches if trace.tokens[len(self.tokens)] == token]
        state = self.state.then(token)
        tokens = (*self.tokens, token)
        rollout = Rollout(self.row, parent, state, tokens, self.observations, matches)
        return rollout.append_observation()

    def append_observation(self) -> Rollout:
        """Reuse a known program's observation if possible, since `valid` can be slow to compute."""
        if self.matches:
            observation = self.matches[0].observations[len(self.tokens)]
        else:
            seen = np.array(self.state.seen, np.float32)
            observation = Observation(list(self.state.valid), seen, self.state.binds)
        return self._replace(observations=(*self.observations, observation))

    @property
    def valid(self) -> list[int]:
        return self.observations[-1].valid

    def build_trace(self, problem: Problem) -> Trace:
        reward = float(problem.reward(self.state))
        if not math.isfinite(reward):
            raise RunError(f"{type(problem).__name__}.reward returned {reward}")
        return Trace(self.tokens, self.observations, reward)


def replay_program(problem: Problem, tokens: Program, known: Iterable[Trace]) -> Trace | None:
    """Execute a stored program. None unless the task still accepts and rewards it."""
    rollout = Rollout.start(0, problem, known)
    for token in tokens:
        if token not in rollout.valid:
            return None
        rollout = rollout.append_token(token)
    trace = rollout.build_trace(problem)
    return trace if trace.reward > 0 and not rollout.valid else None


class BloomFilter:
    """A set with no false negatives, and false positives at `error_rate` when at `capacity`."""

    def __init__(self, capacity: int, error_rate: float) -> None:
        byte_count = math.ceil(-capacity * math.log(error_rate) / math.log(2) ** 2 / 8)
        if byte_count > 4e9:
            raise RunError(f"the filter needs {byte_count / 1e9:,.1f} GB; lower --bloom-capacity")
        self.bits = bytearray(byte_count)
        self.hash_count = max(round(-math.log2(error_rate)), 1)

    def get_bit_positions(self, key: Sequence[int]) -> Iterator[tuple[int, int]]:
        digest = hashlib.shake_128(struct.pack(f"<{len(key)}i", *key)).digest(8 * self.hash_count)
        for (number,) in struct.iter_unpack("<Q", digest):
            yield (number >> 3) % len(self.bits), 1 << (number & 7)

    def add(self, key: Sequence[int]) -> None:
        for byte, bit in self.get_bit_positions(key):
            self.bits[byte] |= bit

    def __contains__(self, key: Sequence[int]) -> bool:
        return all(self.bits[byte] & bit for byte, bit in self.get_bit_positions(key))

    def state_dict(self) -> Tensor:
        return torch.frombuffer(self.bits, dtype=torch.uint8)

    def load_state_dict(self, bits: Tensor) -> None:
        """Add the members of a filter with the same capacity and error rate."""
        self.state_dict().bitwise_or_(bits)


class ProgramTable(list[dict[Program, Trace | None]]):
    """Each problem's rewarded programs. A program's Trace is None until it is first executed."""

    def state_dict(self) -> Tensor:
        """The problem index, length and tokens of every program, concatenated."""
        records = [(index, len(x), *x) for index, programs in enumerate(self) for x in programs]
        return torch.from_numpy(np.fromiter(chain.from_iterable(records), np.int32))

    def load_state_dict(self, records: Tensor) -> None:
        numbers = iter(records.tolist())
        for index in numbers:
            length = next(numbers)
            self[index][tuple(islice(numbers, length))] = None


class Memory:
    """Each problem's rewarded programs, and the prefixes whose completions have all been tried."""

    def __init__(self, args: Args, problem_count: int, fingerprint: str = "") -> None:
        self.fingerprint = str(fingerprint)  # of the problems
        self.programs = ProgramTable({} for _ in range(problem_count))
        self.exhausted = BloomFilter(args.bloom_capacity, args.bloom_error_rate)

    def add(self, index: int, trace: Trace) -> None:
        if trace.reward > 0:
            self.programs[index][trace.tokens] = trace

    def get_traces(self, index: int, problem: Problem) -> list[Trace]:
        programs = self.programs[index]
        for tokens in [tokens for tokens, trace in programs.items() if trace is None]:
            known = filter(None, programs.values())
            programs[tokens] = replay_program(problem, tokens, known)
            if programs[tokens] is None:
                warnings.warn("dropping stored programs that the task now rejects", stacklevel=1)
                del programs[tokens]
        return list(filter(None, programs.values()))

    def keep_best(self, index: int, scores: Sequence[float], limit: int) -> None:
        """Keep the `limit` programs of a problem that have the highest `scores`."""
        programs = list(self.programs[index])
        for position in np.argsort(np.negative(scores), kind="stable")[limit:]:
            del self.programs[index][programs[position]]


# Sampling


def sample(
    args: Args,
    policy: Policy,
    memory: Memory,
    problems: dict[int, Problem],
    max_rollouts: int = sys.maxsize,
) -> tuple[Batch, dict[str, Tensor]]:
    """An actor's step (MAPO, Algorithm 2): explore, score the memory, and weight the programs.

    `problems` is the batch, by index in the memory. At most `max_rollouts` are written at once.
    """
    uses_memory = args.objective != "reinforce"
    indices = list(problems)
    features = [problem.features() for problem in problems.values()]
    policy.eval()
    with torch.inference_mode():
        encoding, state = policy.encode(to_device(stack_features(features), policy.device))

    # One sample from the policy for each problem, and one rollout of systematic exploration
    explores = uses_memory and args.explore and args.exploring_rollouts
    requests = list(product(range(len(indices)), [False, True] if explores else [False]))
    samples = []
    for group in batched(requests, min(max_rollouts, len(requests)), strict=False):
        for (row, explore), trace in roll_out(policy, encoding, state, memory, problems, group):
            if explore:
                memory.add(indices[row], trace)
            else:
                samples.append(trace)

    stored = [
        select_traces(args, memory, *item) if uses_memory else [] for item in problems.items()
    ]
    log_probs = score_memory(policy, encoding, state, stored)
    policy.train()
    weights = compute_weights(args, stored, log_probs, samples)

    if uses_memory:  # after the weights, for which a new sample is still outside the memory
        for index, traces, log_prob, trace in zip(indices, stored, log_probs, samples, strict=True):
            scores = log_prob.numpy() + np.log([x.reward for x in traces])
            memory.keep_best(index, scores, args.memory_size)
            memory.add(index, trace)

    p = torch.stack([log_prob.exp().sum() for log_prob in log_probs])
    metrics = {
        "sample_reward": torch.tensor([trace.reward for trace in samples]).mean(),
        "memory_probability": p.mean(),
        "clipped_share": ((p > 0) & (p < args.clip)).float().mean(),
    }
    candidates = [[*traces, trace] for traces, trace in zip(stored, samples, strict=True)]
    weights = round_small_weights(weights, args.min_weight)
    return build_batch(policy, features, candidates, weights), metrics


@torch.inference_mode()
def roll_out(
    policy: Policy,
    encoding: Encoding,
    state: DecoderState,
    memory: Memory,
    problems: dict[int, Problem],
    requests: Sequence[tuple[int, bool]],
) -> list[tuple[tuple[int, bool], Trace]]:
    """Sample a program for each (row, explore), in sorted order.

    Exploration (MAPO, Algorithm 1) skips exhausted prefixes. It yields no program when it reaches
    a prefix whose continuations are all exhausted.
    """
    indices = list(problems)
    active = {}
    for row, explore in requests:
        problem = problems[indices[row]]
        active[row, explore] = Rollout.start(row, problem, memory.get_traces(indices[row], problem))
    traces = {}
    while active:
        log_probs, state = predict_next_tokens(policy, encoding, state, list(active.values()))
        # Sorting by log pi plus Gumbel noise samples the tokens without replacement.
        gumbel_noise = -torch.empty(log_probs.shape).exponential_().log().numpy()
        orders = np.argsort(-(log_probs + gumbel_noise), axis=1)
        for position, (request, rollout) in enumerate(list(active.items())):
            row, explore = request
            prefix = (indices[row], *rollout.tokens)
            for token in orders[position, : len(rollout.valid)].tolist():
                if not explore or (*prefix, token) not in memory.exhausted:
                    break
            else:
                memory.exhausted.add(prefix)
                del active[request]
                continue
            active[request] = rollout.append_token(token, parent=position)
            if not active[request].valid:
                traces[request] = active.pop(request).build_trace(problems[indices[row]])
                if explore:
                    memory.exhausted.add((*prefix, token))
    return sorted(traces.items())


def select_traces(args: Args, memory: Memory, index: int, problem: Problem) -> list[Trace]:
    """A problem's programs. With --reward-mode best, those below its best reward are dropped."""
    if args.reward_mode == "best":
        rewards = [trace.reward for trace in memory.get_traces(index, problem)]
        memory.keep_best(index, rewards, rewards.count(max(rewards, default=0)))
    return memory.get_traces(index, problem)


@torch.inference_mode()
def score_memory(
    policy: Policy, encoding: Encoding, state: DecoderState, stored: list[list[Trace]]
) -> Sequence[Tensor]:
    """log pi of each problem's stored programs."""
    log_prob = torch.zeros(0)
    if any(stored):
        programs = to_device(stack_programs(stored, state.used.shape[1]), policy.device)
        log_prob = compute_log_likelihood(policy, encoding, state, programs).cpu()
    return log_prob.split([len(traces) for traces in stored])


def compute_weights(
    args: Args, stored: list[list[Trace]], log_probs: Sequence[Tensor], samples: list[Trace]
) -> Tensor:
    """The weights of each problem's stored programs and then of its sample, concatenated."""
    if args.objective == "reinforce":
        return compute_reinforce_weights(args, torch.tensor([trace.reward for trace in samples]))
    weights = []
    for traces, log_prob, sampled in zip(stored, log_probs, samples, strict=True):
        reward = torch.tensor([trace.reward for trace in traces])
        sampled_reward = sampled.reward
        if args.reward_mode == "best":
            best_reward = max((trace.reward for trace in traces), default=0)
            sampled_reward = float(sampled.reward > 0 and sampled.reward >= best_reward)
            reward = torch.ones_like(reward)
        if args.objective == "mapo":
            is_inside = any(trace.tokens == sampled.tokens for trace in traces)
            outside_reward = None if is_inside else sampled_reward
            inside, outside = compute_mapo_weights(args, log_prob, reward, outside_reward)
        else:
            inside = compute_likelihood_weights(args, log_prob, reward)
            outside = 0.0
        weights += [*inside.tolist(), outside]
    return torch.tensor(weights)


def search_programs(problem: Problem, program_limit: int, state_limit: int) -> list[Program]:
    """Rewarded programs, shortest first, by breadth-first search over the promising tokens."""
    frontier: deque[tuple[Program, State]] = deque([((), problem.start())])
    found: list[Program] = []
    state_count = 0
    while frontier and len(found) < program_limit:
        program, state = frontier.popleft()
        tokens = problem.promising(state) if state_count < state_limit else []
        frontier.extend(((*program, int(token)), state.then(token)) for token in tokens)
        state_count += len(tokens)
        if not tokens and problem.reward(state) > 0:
            found.append(program)
    return found


def run_warm_start(args: Args, task: Task, problems: Sequence[Problem], memory: Memory) -> None:
    """Fill the memory before training. The result is cached for a task with a fingerprint."""
    search = partial(search_programs, program_limit=args.memory_size, state_limit=args.search_steps)
    if memory.fingerprint:
        with require_package("a task with a fingerprint"):
            from onefile_rl.extras.search_cache import search_with_cache
        settings = (args.env_id, args.env_kwargs, search.keywords)
        found = search_with_cache(task, problems, search, settings)
    else:
        found = [search(problem) for problem in tqdm(problems, "Warm start", leave=False)]
    for index, programs in enumerate(found):
        for program in programs:
            memory.programs[index][program] = None
            memory.exhausted.add((index, *program))
    print(f"The warm start solved {np.mean(list(map(bool, found))):.1%} of the problems.")


# Training


def iterate_batches(
    args: Args, problems: Sequence[Problem], shard: range, start: int
) -> Iterator[dict[int, Problem]]:
    """Batches of problems by index, from batch `start` of a series of shuffled passes over `shard`.

    The problems of every 8 batches are sorted by length, so that the encoder reads little padding.
    """
    lengths = {index: len(problems[index].features()[0]) for index in shard}
    batch_count = max(len(shard) // args.batch_size, 1)
    first_epoch, skip_count = divmod(start, batch_count)
    for epoch in count(first_epoch):
        order = np.random.default_rng(derive_seed(args, "order", epoch)).permutation(shard)
        pools = batched(
            order[: batch_count * args.batch_size].tolist(), 8 * args.batch_size, strict=False
        )
        indices = chain.from_iterable(sorted(pool, key=lengths.__getitem__) for pool in pools)
        for batch in islice(batched(indices, args.batch_size, strict=False), skip_count, None):
            yield {index: problems[index] for index in batch}
        skip_count = 0


def train(args: Args) -> dict[str, Any]:
    """Train, or continue `args.resume`, and return the contents of result.json."""
    validate_args(args)
    device = configure_torch(args)
    if args.ask:
        return answer_question(args)
    if args.eval_only:
        return evaluate_checkpoint(args, device)

    with ExitStack() as signal_stack, ExitStack() as stack:
        task = open_task(args, stack)
        args = apply_task_defaults(args, task)
        eval_problems = task.problems(args.eval_split) if args.eval_episodes else []
        problems = task.problems("train")
        max_rollouts = getattr(task, "max_rollouts", sys.maxsize)
        memory = Memory(args, len(problems), getattr(task, "fingerprint", ""))
        agent = Agent(get_policy_sizes(task, problems[0]), args).to(device)
        if args.num_actors:
            check_args(args, "at most one per problem", lambda x: x <= len(problems), "num_actors")
            with require_package("--num-actors"):
                from onefile_rl.extras.actors import ActorPool, connect_to_ray

                stack.enter_context(connect_to_ray(args.ray_address))
            actors = ActorPool(create_actor_sampler, args, memory)

        directory = lock_run_directory(args, stack)
        step, start_time = restore_checkpoint(args, agent, memory)
        if args.explore and args.warm_start and args.objective != "reinforce" and not args.resume:
            run_warm_start(args, task, problems, memory)
        signals = signal_stack.enter_context(defer_signals())  # until now, nothing needed saving
        writer = open_writer(args, stack, directory, step, device)

        def save() -> None:
            save_checkpoint(args, directory, agent, memory, step, start_time)

        stack.enter_context(save_on_error(directory, save))
        batches = iterate_batches(args, problems, range(len(problems)), step)
        precision = "bf16" if select_bf16(args, device) else "fp32"
        print(f"{args.env_id} on {device}: {precision}, uncompiled, {args.num_threads} thread(s)")
        progress = stack.enter_context(tqdm(total=args.total_updates, initial=step, mininterval=1))

        while step < args.total_updates and not signals:
            if not args.num_actors:
                batch, metrics = sample(args, agent.actor, memory, next(batches), max_rollouts)
            elif received := actors.receive_sample(agent.actor, step, signals):
                batch, metrics = received
            else:
                break  # a signal arrived first
            metrics |= update_agent(args, agent, to_device(batch, device), step)
            step += 1

            check_finite(metrics, step)
            sample_return = metrics["sample_reward"].item() + getattr(task, "return_offset", 0)
            progress.set_postfix_str(f"return {sample_return:.2f}", refresh=False)
            progress.update()
            if is_due(args, step, 10) or step == args.total_updates:
                for name, metric in metrics.items():
                    writer.add_scalar(f"losses/{name}", metric.item(), step)
                writer.add_scalar("charts/episodic_return", sample_return, step)
                writer.add_scalar("charts/SPS", step / (time.perf_counter() - start_time), step)
            if is_due(args, step, args.eval_freq):
                log_evaluation(args, agent, task, eval_problems, writer, step, signals)
            if is_due(args, step, args.save_freq):
                save()

        save()
        progress.close()
        evaluation = log_evaluation(args, agent, task, eval_problems, writer, step, signals)
        return write_result(directory, evaluation, step, start_time, signals)


def create_actor_sampler(
    args: Args, memory: Memory, index: int, step: int
) -> tuple[Policy, Iterator[tuple[list[int], tuple[Batch, dict[str, Tensor]]]]]:
    """In the process of actor `index`: a policy, and its samples for every Nth problem."""
    torch.set_num_threads(1)
    torch.manual_seed(derive_seed(args, "actor", index, step))
    task = open_task(args, ExitStack())  # open until the process exits
    problems = task.problems("train")
    policy = Policy(get_policy_sizes(task, problems[0]), args)
    shard = range(index, len(problems), args.num_actors)
    batches = iterate_batches(args, problems, shard, step // args.num_actors)
    return policy, ((list(batch), sample(args, policy, memory, batch)) for batch in batches)


# Evaluation


class Prediction(NamedTuple):
    log_prob: float
    rollout: Rollout
    record: dict[str, Any]  # from Problem.show


@torch.inference_mode()
def run_beam_search(
    args: Args, policy: Policy, problems: Sequence[Problem]
) -> list[Prediction | None]:
    """Each problem's likeliest program, or None if there are only dead ends. No reward is read."""
    features = stack_features([problem.features() for problem in problems])
    encoding, state = policy.encode(to_device(features, policy.device))
    predictions: list[Prediction | None] = [None] * len(problems)
    beams = [(0.0, Rollout.start(row, problem)) for row, problem in enumerate(problems)]
    while beams:
        rollouts = [rollout for _, rollout in beams]
        log_probs, state = predict_next_tokens(policy, encoding, state, rollouts)
        totals = log_probs + np.array([[log_prob] for log_prob, _ in beams])
        beams = []
        for row, group in groupby(enumerate(rollouts), lambda item: item[1].row):
            candidates = [(totals[i, token], i, token) for i, x in group for token in x.valid]
            for log_prob, parent, token in sorted(candidates, reverse=True)[: args.beam_size]:
                if (best := predictions[row]) and log_prob <= best.log_prob:
                    break  # longer programs are less likely still
                rollout = rollouts[parent].append_token(token, parent)
                if rollout.valid:
                    beams.append((log_prob, rollout))
                elif record := problems[row].show(rollout.state):
                    predictions[row] = Prediction(log_prob, rollout, record)
    return predictions


def evaluate_agent(
    args: Args,
    agent: Agent,
    task: Any,
    problems: Sequence[Problem],
    video: Path,
    signals: list[int],
) -> dict[str, Any]:
    """The accuracy of beam search. Writes each prediction into the run directory."""
    rewards = []
    lines = []
    group_size = min(getattr(task, "max_rollouts", 32), 32)
    for group in batched(problems[: args.eval_episodes], group_size, strict=False):
        if signals:
            return {}
        predictions = run_beam_search(args, agent.average, group)
        for problem, prediction in zip(group, predictions, strict=True):
            rewards.append(prediction.rollout.build_trace(problem).reward if prediction else 0.0)
            record = prediction.record if prediction else {"program": None}
            lines.append(format_record(record | {"correct": rewards[-1] > 0}) + "\n")
            if args.capture_video and len(lines) == 1 and prediction:
                task.record_video(problem, prediction.rollout.tokens, video)
    prefix = "eval-" if args.eval_only else ""
    directory = video.parent.parent
    (directory / f"{prefix}predictions-{args.eval_split}.jsonl").write_text("".join(lines))
    return {
        "eval_accuracy": float(np.mean(np.greater(rewards, 0))),
        "eval_return": float(np.mean(rewards) + getattr(task, "return_offset", 0)),
        "eval_return_std": float(np.std(rewards)),
        "held_out": getattr(task, "held_out", True),
    }


def format_record(record: dict[str, Any]) -> str:
    """JSON, with NumPy values as numbers and any other object as text."""
    return json.dumps(record, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))


def format_result(result: dict[str, Any]) -> str:
    label = "return" if result["held_out"] else "training return (the inputs are not held out)"
    return f"Accuracy {result['eval_accuracy']:.1%}; {label} {result['eval_return']:.2f}"


def answer_question(args: Args) -> dict[str, Any]:
    """--ask: answer with the policy of --resume, or else with the shipped one."""
    if not args.resume:
        with require_package("--ask without --resume"):
            from onefile_rl.tasks.wikitables import SHIPPED_POLICY
        shipped = torch.load(SHIPPED_POLICY, weights_only=True)
        args = replace(args, env_id=shipped["env_id"], hidden_sizes=shipped["hidden_sizes"])
    with ExitStack() as stack:
        task = open_task(args, stack)
        problem = task.pose(*args.ask)
    agent = Agent(get_policy_sizes(task, problem), args)
    if args.resume:
        load_agent(args, agent)
    elif shipped["sizes"] == agent.average.sizes:
        agent.average.load_state_dict(shipped["weights"])
    else:
        raise RunError(f"the shipped policy does not fit --env-kwargs {args.env_kwargs}")
    (prediction,) = run_beam_search(args, agent.average, [problem])
    if not prediction:
        raise RunError("no program was found for that question")
    print(f"Program: {prediction.record['program']}")
    print(f"Answer: {' | '.join(map(str, prediction.record['answer']))}")
    return prediction.record


# Batching


class Programs(NamedTuple):
    """P programs of up to T tokens."""

    steps: Steps
    step_indices: Tensor  # (P, T): the step that each token follows
    tokens: Tensor  # (P, T)
    mask: Tensor  # (P, T): False in the padding


def stack_features(features: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Features:
    words, keys, links = zip(*features, strict=True)
    word_counts = torch.tensor([len(x) for x in words])
    key_counts = torch.tensor([len(x) for x in keys])
    word_mask = torch.arange(int(word_counts.max())) < word_counts[:, None]
    key_mask = torch.arange(max(int(key_counts.max()), 1)) < key_counts[:, None]
    padded_links = np.zeros((*key_mask.shape, word_mask.shape[1], links[0].shape[2]), np.float32)
    for padded, array in zip(padded_links, links, strict=True):
        padded[: array.shape[0], : array.shape[1]] = array
    return Features(
        words=torch.from_numpy(np.concatenate(words)).float(),
        word_mask=word_mask,
        keys=torch.from_numpy(np.concatenate(keys)).float(),
        key_mask=key_mask,
        links=torch.from_numpy(padded_links),
    )


class Node(NamedTuple):
    """One of Steps."""

    row: int
    depth: int
    parent: int  # the index of a Node; at depth 0, a row of the DecoderState
    previous: int
    observation: Observation


def stack_steps(nodes: list[Node], token_count: int) -> Steps:
    *columns, observations = zip(*nodes, strict=True)
    rows, depths, parents, previous_tokens = np.array(columns)
    valid_tokens, seen, binds = zip(*observations, strict=True)
    valid = np.zeros((len(nodes), token_count), bool)
    node_indices = np.arange(len(nodes)).repeat(list(map(len, valid_tokens)))
    valid[node_indices, np.fromiter(chain(*valid_tokens), int)] = True

    level_order = depths.argsort(stable=True)
    levels = np.split(level_order, np.bincount(depths).cumsum()[:-1])
    level_parents = [parents[levels[0]]]
    level_parents += [above.searchsorted(parents[level]) for above, level in pairwise(levels)]
    return Steps(
        row=torch.from_numpy(rows),
        previous=torch.from_numpy(previous_tokens),
        seen=torch.from_numpy(np.array(seen)),
        binds=torch.from_numpy(np.array(binds)),
        valid=torch.from_numpy(valid),
        row_sizes=dict(Counter(rows.tolist())),
        level_order=torch.from_numpy(level_order),
        level_parents=list(map(torch.from_numpy, level_parents)),
    )


def stack_programs(traces_by_row: Sequence[Sequence[Trace]], token_count: int) -> Programs:
    """Merge the programs of each problem into a tree of their prefixes."""
    programs = [(row, trace) for row, traces in enumerate(traces_by_row) for trace in traces]
    lengths = np.array([len(trace.tokens) for _, trace in programs])
    mask = np.arange(lengths.max()) < lengths[:, None]
    nodes: list[Node] = []
    children: dict[tuple[int, int], int] = {}  # (parent, token) -> the index of a Node
    paths = []
    for row, trace in programs:
        index = row
        for depth, previous in enumerate((-1, *trace.tokens[:-1])):
            if (index, previous) not in children:
                children[index, previous] = len(nodes)
                nodes.append(Node(row, depth, index, previous, trace.observations[depth]))
            index = children[index, previous]
            paths.append(index)
    step_indices = np.zeros(mask.shape, int)
    step_indices[mask] = paths
    tokens = np.zeros(mask.shape, int)
    tokens[mask] = [token for _, trace in programs for token in trace.tokens]
    arrays = (step_indices, tokens, mask)
    return Programs(stack_steps(nodes, token_count), *map(torch.from_numpy, arrays))


def build_batch(
    policy: Policy,
    features: list[tuple[np.ndarray, np.ndarray, np.ndarray]],
    candidates: list[list[Trace]],
    weights: Tensor,
) -> Batch:
    """The programs with a non-zero weight and their problems; the first if there is none."""
    is_selected = weights != 0
    is_selected[0] |= not is_selected.any()
    flags = iter(is_selected.tolist())
    selected = [[trace for trace in traces if next(flags)] for traces in candidates]
    stacked = stack_features([x for x, traces in zip(features, selected, strict=True) if traces])
    token_count = len(policy.shared_keys) + stacked.key_mask.shape[1]
    programs = stack_programs([traces for traces in selected if traces], token_count)
    return Batch(stacked, programs, weights[is_selected])


def predict_next_tokens(
    policy: Policy, encoding: Encoding, state: DecoderState, rollouts: list[Rollout]
) -> tuple[np.ndarray, DecoderState]:
    """log pi of the next token of N unfinished programs, (N, tokens), and their new states."""
    nodes = [
        Node(x.row, 0, x.parent, x.tokens[-1] if x.tokens else -1, x.observations[-1])
        for x in rollouts
    ]
    steps = to_device(stack_steps(nodes, state.used.shape[1]), policy.device)
    log_probs, state = policy.decode(encoding, state, steps)
    if log_probs.isnan().any():
        raise DivergenceError("the policy returned NaN; check the features and --learning-rate")
    return log_probs.cpu().numpy(), state


def to_device(value: Any, device: torch.device) -> Any:
    """Move a tensor, or the tensors in nested lists and named tuples."""
    if isinstance(value, tuple):
        return type(value)(*(to_device(field, device) for field in value))
    if isinstance(value, list):
        return [to_device(element, device) for element in value]
    return value.to(device) if isinstance(value, Tensor) else value


# The default task


class Arithmetic:
    """Worded expressions of three numbers, beside a distractor. Only the answer is given.

    A program is two expressions, `operator a b`, whose arguments are numbers or the first result.
    Tokens 0 to 3 are the operators, 4 is that result, and 5 to 8 are the question's numbers.
    """

    OPERATORS = (operator.add, operator.sub, operator.mul, max)
    PHRASES = (
        ("the sum of A and B", "the total of A and B", "the result of adding B to A"),
        ("the excess of A over B", "the result of taking B from A", "the rise from B to A"),
        ("the product of A and B", "the result of multiplying A by B"),
        ("the larger of A and B", "the maximum of A and B"),
    )
    VOCABULARY = np.unique(re.findall("[a-z]+", f"{PHRASES} on page find"))
    num_tokens = 4
    num_variables = 1
    updates = 500

    def __init__(self, held_out: bool = True) -> None:
        self.held_out = held_out

    def problems(self, split: str) -> list[ArithmeticProblem]:
        rng = random.Random(split)
        problems: list[ArithmeticProblem] = []
        while len(problems) < (2_000 if split == "train" else 300):
            problem = self.generate_problem(rng, ("train", "dev", "test").index(split))
            # The policy does not see the numbers, so only a new wording is a new input.
            wording_hash = zlib.crc32(re.sub(r"\d+", "N", problem.text).encode())
            if not self.held_out or split == {0: "dev", 1: "test"}.get(wording_hash % 6, "train"):
                problems.append(problem)
        return problems

    def generate_problem(self, rng: random.Random, split_index: int) -> ArithmeticProblem:
        value, *other_numbers = rng.sample(range(2, 30), 3)
        text = str(value)
        for number in other_numbers:
            index = rng.randrange(4)
            (a_text, a), (b_text, b) = rng.sample([(text, value), (str(number), number)], 2)
            text = rng.choice(self.PHRASES[index]).replace("A", a_text).replace("B", b_text)
            value = self.OPERATORS[index](a, b)
        page = 30 + 3 * rng.randrange(20) + split_index
        text = rng.choice([f"on page {page} find {text}", f"find {text} on page {page}"])
        return ArithmeticProblem(text, value)


class ArithmeticProblem(NamedTuple):
    text: str
    answer: int

    def features(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        words = np.array(self.text.split())
        links = np.eye(len(words))[np.char.isdigit(words)]  # a number links to its own word
        return words[:, None] == Arithmetic.VOCABULARY, np.ones((len(links), 1)), links[..., None]

    def start(self) -> ArithmeticState:
        return ArithmeticState(tuple(map(int, re.findall(r"\d+", self.text))), ())

    def reward(self, state: ArithmeticState) -> float:
        return float(len(state.tokens) == 6 and state.compute_value(3) == self.answer)

    def promising(self, state: ArithmeticState) -> list[int]:
        return state.valid

    def show(self, state: ArithmeticState) -> dict[str, Any]:
        names = ["add", "subtract", "multiply", "max", "v0", *state.numbers]
        program = "({} {} {}) ({} {} {})".format(*(names[token] for token in state.tokens))
        return {"question": self.text, "program": program, "answer": state.compute_value(3)}


class ArithmeticState(NamedTuple):
    numbers: tuple[int, ...]
    tokens: Program

    @property
    def valid(self) -> list[int]:
        length = len(self.tokens)
        if length % 3 == 0:
            return [0, 1, 2, 3] if length < 6 else []
        if length == 5 and 4 not in self.tokens:  # the first result must be used
            return [4]
        return [token for token in range(4 if length > 3 else 5, 9) if token not in self.tokens]

    @property
    def seen(self) -> list[bool]:
        return [len(self.tokens) == 3]

    @property
    def binds(self) -> int:
        return 0 if len(self.tokens) == 3 else -1

    def then(self, token: int) -> ArithmeticState:
        return ArithmeticState(self.numbers, (*self.tokens, token))

    def compute_value(self, start: int) -> int:
        """The value of the expression whose operator is `tokens[start]`."""
        function, *arguments = self.tokens[start : start + 3]
        a, b = (self.compute_value(0) if x == 4 else self.numbers[x - 5] for x in arguments)
        return Arithmetic.OPERATORS[function](a, b)


# Loading a task


def open_task(args: Args, stack: ExitStack) -> Any:
    """The default Task, a registered env that is one, or an adapted env. `stack` closes it."""
    if args.env_id == "Arithmetic-v0":
        return Arithmetic(held_out=args.disjoint_splits)
    stack.enter_context(require_package(f"--env-id {args.env_id}"))
    from onefile_rl.extras.task_checks import CheckedTask
    from onefile_rl.tasks.episodes import EpisodeTask

    env = make_env(args)
    task: Any = env.unwrapped
    if hasattr(task, "action_space") and not hasattr(task, "problems"):
        max_instances = 2 * args.batch_size + 50 if args.eval_episodes else 1
        task = EpisodeTask(env, partial(make_env, args), max_instances, args.disjoint_splits)
    stack.callback(task.close)
    return CheckedTask(task, args.env_id)


def make_env(args: Args, **overrides: Any) -> gym.Env:
    """`gym.make`. An exception from the env's own code passes through."""
    enable_local_import(args, args.env_id)
    # gymnasium's checker would require spaces, which a Task does not have.
    kwargs = {"disable_env_checker": True} | json.loads(args.env_kwargs) | overrides
    try:
        return gym.make(args.env_id, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" not in str(error):
            raise
        raise RunError(f"cannot make {args.env_id}: {error}") from error


def apply_task_defaults(args: Args, task: Task) -> Args:
    """A copy of `args`, in which the settings that were left to the task have its values."""
    args = copy.copy(args)
    args.total_updates = args.total_updates or int(getattr(task, "updates", 1_000))
    args.memory_size = args.memory_size or int(getattr(task, "memory_size", 50))
    if args.reward_mode == "auto":
        args.reward_mode = getattr(task, "reward_mode", "raw")
    return args


def get_policy_sizes(task: Task, problem: Problem) -> dict[str, int]:
    words, keys, links = problem.features()
    return {
        "shared": int(task.num_tokens + task.num_variables),
        "variables": int(task.num_variables),
        "word": words.shape[1],
        "key": keys.shape[1],
        "link": links.shape[2],
        "seen": len(problem.start().seen),
    }


# Settings


class RunError(Exception):
    """Invalid input or configuration. `main` prints the message and exits with status 1."""


def validate_args(args: Args) -> None:
    if args.env_id == "Arithmetic-v0" and (args.capture_video or (args.ask and args.resume)):
        raise RunError(
            "Arithmetic-v0 has no tables for --ask, and no rgb_array for --capture-video"
        )
    ask = tuple(map(str, args.ask))
    args.ask = ()  # validate_common_args expects a tuple to hold integers
    validate_common_args(args)
    args.ask = ask
    check_args(args, "0 or more", lambda x: x >= 0, "total_updates", "search_steps", "memory_size")
    check_args(args, "above 0", lambda x: x > 0, "inside_samples", "sync_every")
    check_args(args, "above 0", lambda x: x > 0, "bloom_capacity", "learning_rate")
    check_args(args, "from 0 to 1", lambda x: 0 <= x <= 1, "clip", "min_weight")
    check_args(args, "from 0 to 0.9", lambda x: 0 <= x <= 0.9, "dropout")
    check_args(args, "above 0 and below 1", lambda x: 0 < x < 1, "bloom_error_rate")
    check_args(args, "from 1 to 1,024", lambda x: 1 <= x <= 1024, "beam_size")
    check_args(args, "from 0 to 1,024", lambda x: 0 <= x <= 1024, "num_actors")
    check_args(args, "one width, repeated", lambda x: len(set(x)) == 1, "hidden_sizes")
    check_args(args, "a table and a question in quotes", lambda x: len(x) in (0, 2), "ask")
    check_args(args, "off, since this script cannot compile", operator.not_, "compile")
    if args.env_id == "Arithmetic-v0" and not args.ask:
        check_args(args, "'{}' for Arithmetic-v0", lambda x: x == "{}", "env_kwargs")
    if not args.num_actors:
        check_args(args, "used with --num-actors", operator.not_, "ray_address")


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


# Run directory and logging


class DivergenceError(RunError):
    """A NaN or infinity in the learner. The last checkpoint is left as it is."""


def check_finite(tensors: dict[str, Tensor], step: int) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            advice = "reduce the learning rates or the reward scale"
            raise DivergenceError(f"{name} is NaN or infinite at step {step}; {advice}")


def is_due(args: Args, step: int, interval: int) -> bool:
    """Whether `step` is a multiple of `interval`, before the run's end."""
    return interval > 0 and step % interval == 0 and step < args.total_updates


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
    args: Args,
    agent: Agent,
    task: Task,
    problems: Sequence[Problem],
    writer: SummaryWriter,
    step: int,
    signals: list[int],
) -> dict[str, Any]:
    """Evaluate without affecting training. The result is empty if a signal interrupts it."""
    if args.eval_episodes == 0:
        return {}
    video = Path(writer.log_dir, "videos", f"step-{step}.mp4")
    with torch.random.fork_rng(devices=[]):
        result = evaluate_agent(args, agent, task, problems, video, signals)
    if result:
        writer.add_scalar("eval/accuracy", result["eval_accuracy"], step)
        writer.add_scalar("eval/episodic_return", result["eval_return"], step)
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
    args: Args, directory: Path, agent: Agent, memory: Memory, step: int, start_time: float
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
        "buffer": get_attributes(memory),
        "envs": [],  # no episode lasts from one update to the next
        "rng": get_rng_state(),
    }
    write_atomically(directory / "checkpoint.pt", checkpoint)
    write_atomically(directory / "policy.pt", export_policy(args, agent))


def restore_checkpoint(args: Args, agent: Agent, memory: Memory) -> tuple[int, float]:
    """Load --resume, if any. Returns the step, and a start time that counts the time so far."""
    if not args.resume:
        return 0, time.perf_counter()
    checkpoint = load_agent(args, agent)
    step = checkpoint["step"]
    description = f"at least the checkpoint's step, {step}"
    check_args(args, description, lambda x: x >= step, "total_updates")
    if checkpoint["buffer"]["fingerprint"] != memory.fingerprint:
        raise RunError(f"the training problems have changed since {args.resume} was saved")
    set_attributes(memory, checkpoint["buffer"])
    for group in agent.actor_optimizer.param_groups:  # they hold the stored run's rate
        group["lr"] *= args.learning_rate / checkpoint["settings"]["learning_rate"]
    set_rng_state(checkpoint["rng"])
    return step, time.perf_counter() - checkpoint["wall_seconds"]


def export_policy(args: Args, agent: Agent) -> dict[str, Any]:
    """The contents of policy.pt: the averaged weights, and the sizes that Policy needs."""
    return {
        "algorithm": ALGORITHM,
        "format_version": 1,
        "env_id": args.env_id,
        "env_kwargs": args.env_kwargs,
        "sizes": agent.average.sizes,
        "hidden_sizes": args.hidden_sizes,
        "weights": dict(agent.average.state_dict()),
    }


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


def evaluate_checkpoint(args: Args, device: torch.device) -> dict[str, Any]:
    directory = Path(str(args.resume))
    with ExitStack() as stack:
        task = open_task(args, stack)
        problems = task.problems(args.eval_split)
        agent = Agent(get_policy_sizes(task, problems[0]), args).to(device)
        step = load_agent(args, agent)["step"]
        video = directory / "videos" / "eval.mp4"
        result = evaluate_agent(args, agent, task, problems, video, signals=[]) | {"step": step}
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
    try:
        args = tyro.cli(Args, args=argv)
        # Parse again, with the defaults that --resume implies.
        train(tyro.cli(Args, args=argv, default=Args(resume=args.resume)))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
