"""mapo.py's --num-actors: samples batches in Ray processes."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import Tensor, nn

from onefile_rl.datasets import InputError

POLL_SECONDS = 0.5  # between checks for a signal
MAX_RESTARTS = 3  # of one actor, without a reply in between
FILTER_SYNC_INTERVAL = 50  # an actor's batches between sending its Bloom filter

type Sample = tuple[Any, dict[str, Tensor]]  # the script's Batch, and its metrics
# From create_sampler(args, memory, actor index, first step): the policy, and a stream of each
# batch's problem indices and Sample
type Sampler = tuple[nn.Module, Iterator[tuple[list[int], Sample]]]


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Connect to `address`, or start Ray on 127.0.0.1, where it makes no outbound requests."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # selects loopback, on Linux too
    try:
        import ray

        if not address:  # an earlier import of ray has missed that variable
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
        # Even without statistics and dashboard, the API server queries cloud metadata services.
        with patch.object(ray._private.node.Node, "start_api_server"):
            ray.init(address or "local", include_dashboard=False, log_to_driver=False)
    except (ImportError, ConnectionError, ValueError) as error:
        raise InputError(f"--num-actors needs `pip install ray` and a cluster: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


class Reply(NamedTuple):
    sample: Sample
    programs: dict[int, list[tuple[int, ...]]]  # of the batch's problems, by index
    exhausted: Tensor | None  # the Bloom filter


class Actor:
    """Samples in its own process, with the last weights that it received."""

    def __init__(
        self, create_sampler: Callable[..., Sampler], args: Any, memory: Any, index: int, step: int
    ) -> None:
        self.memory = memory
        self.policy, self.samples = create_sampler(args, memory, index, step)

    def sample_batch(self, batch_index: int, weights: dict[str, Tensor] | None) -> Reply:
        if weights:
            self.policy.load_state_dict(weights)
        indices, sample = next(self.samples)
        programs = {index: list(self.memory.programs[index]) for index in indices}
        sends_filter = batch_index % FILTER_SYNC_INTERVAL == 0
        return Reply(sample, programs, self.memory.exhausted.state_dict() if sends_filter else None)


class ActorPool:
    """Round-robin over the actors. Each samples its next batch while the learner uses its last.

    What they find is copied into the learner's `memory`, from which a lost actor restarts.
    """

    def __init__(self, create_sampler: Callable[..., Sampler], args: Any, memory: Any) -> None:
        import ray

        # By value, so that an edited copy of the script reaches every node.
        ray.cloudpickle.register_pickle_by_value(sys.modules[create_sampler.__module__])
        self.remote_class = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Actor)
        self.create_sampler = create_sampler
        self.args = args
        self.memory = memory
        self.actors: dict[int, Any] = {}
        self.weight_versions: dict[int, int] = {}
        self.pending_replies: dict[int, Any] = {}  # by the step that will use them

    def request_reply(self, policy: nn.Module, reply_step: int, step: int) -> None:
        """Request the batch of update `reply_step`, while the learner is at update `step`."""
        batch_index, index = divmod(reply_step, self.args.num_actors)
        if index not in self.actors:
            arguments = (self.args, self.memory, index, reply_step)
            self.actors[index] = self.remote_class.remote(self.create_sampler, *arguments)
            self.weight_versions[index] = -1
        weights = None
        if self.weight_versions[index] != step // self.args.sync_every:
            self.weight_versions[index] = step // self.args.sync_every
            weights = {name: tensor.cpu() for name, tensor in policy.state_dict().items()}
        method = self.actors[index].sample_batch
        self.pending_replies[reply_step] = method.remote(batch_index, weights)

    def receive_sample(self, policy: nn.Module, step: int, signals: list[int]) -> Sample | None:
        """The sample for update `step`, or None if a signal arrives first."""
        import ray

        index = step % self.args.num_actors
        restart_count = 0
        while not signals:
            for reply_step in range(step, step + self.args.num_actors):
                if reply_step not in self.pending_replies:
                    self.request_reply(policy, reply_step, step)
            try:
                reply = ray.get(self.pending_replies[step], timeout=POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayActorError:  # an exception in `sample_batch` passes through
                restart_count += 1
                if restart_count > MAX_RESTARTS:
                    raise
                print(f"Actor {index} was lost, and restarts from the learner's memory.")
                del self.actors[index]
                del self.pending_replies[step]
                continue
            del self.pending_replies[step]
            self.request_reply(policy, step + self.args.num_actors, step)
            self.merge_reply(reply)
            return reply.sample
        return None

    def merge_reply(self, reply: Reply) -> None:
        for index, programs in reply.programs.items():
            self.memory.programs[index] = dict.fromkeys(programs)
        if reply.exhausted is not None:
            self.memory.exhausted.load_state_dict(reply.exhausted)
