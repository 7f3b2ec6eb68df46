"""--async-envs: runs an env in a worker process of gymnasium's AsyncVectorEnv."""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym

CLOSE_TIMEOUT_SECONDS = 10


class RemoteMethods(gym.Wrapper):
    """The worker's side. Calling these leaves results unbatched, and resets to the script."""

    def run_method(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.env, method)(*args, **kwargs)

    def ignore_signals(self) -> None:
        """A terminal signals the whole process group, but the script has to save first."""
        for name in signal.Signals.__members__.keys() & {"SIGINT", "SIGTERM", "SIGHUP"}:
            signal.signal(signal.Signals[name], signal.SIG_IGN)


class WorkerEnv(gym.Wrapper):
    """An env whose `step` can be started early with `step_async`.

    Each env has its own process, so that it can be reset and replayed apart from the others.
    Spaces and attributes are those of a closed instance in this process.
    """

    def __init__(self, make_env: Callable[[], gym.Env]) -> None:
        with make_env() as env:
            super().__init__(env)
        self.worker = gym.vector.AsyncVectorEnv(
            [lambda: RemoteMethods(make_env())],
            shared_memory=False,
            daemon=False,  # an env may start processes of its own
            context="fork" if sys.platform == "linux" else None,  # keeps the env registry
        )
        self.worker.call("ignore_signals")
        self.is_stepping = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.worker.call("run_method", "reset", seed=seed, options=options)[0]

    def step_async(self, action: Any) -> None:
        self.worker.call_async("run_method", "step", action)
        self.is_stepping = True

    def step(self, action: Any) -> Any:
        """Wait for the step that `step_async` started, or else take one with `action`."""
        if not self.is_stepping:
            self.step_async(action)
        self.is_stepping = False
        return self.worker.call_wait()[0]

    def close(self) -> None:
        """Let the worker close its env, and kill it if it is dead or stuck."""
        with suppress(Exception):
            if self.is_stepping:
                self.worker.call_wait(CLOSE_TIMEOUT_SECONDS)
            self.worker.call_async("run_method", "close")
            self.worker.call_wait(CLOSE_TIMEOUT_SECONDS)
        for process in self.worker.processes:
            process.kill()
            process.join()
        self.worker.closed = True
