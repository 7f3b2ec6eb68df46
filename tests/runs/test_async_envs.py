"""--async-envs changes where the envs run, and nothing else."""

import multiprocessing
import signal

import pytest

from helpers import assert_same_state, load_checkpoint, resume, train, transition_budget_scripts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@transition_budget_scripts
def test_workers_give_the_same_state_and_resume_exactly(script):
    changes = {"env_id": "Hopper-v5", "num_envs": 3}
    train(script, "sync", total_timesteps=120, **changes)
    train(script, "async", total_timesteps=51, async_envs=True, **changes)
    resume(script, "async", total_timesteps=120)
    assert_same_state("sync", "async")
    assert not multiprocessing.active_children()


@transition_budget_scripts
def test_workers_step_concurrently(script):
    changes = {"env_id": "envs:Rendezvous-v0", "env_kwargs": {"count": 3}, "num_envs": 3}
    assert train(script, async_envs=True, **changes)["step"] == 30


@transition_budget_scripts
@pytest.mark.parametrize(("event", "error"), [("bug", KeyError), (int(signal.SIGKILL), EOFError)])
def test_failed_worker_stops_the_run_with_a_checkpoint(script, event, error, recwarn):
    with pytest.raises(error):
        train(script, async_envs=True, num_envs=2, env_kwargs={"at_step": [9, event]})
    assert load_checkpoint()["step"] == 16
    assert not multiprocessing.active_children()
    if event == "bug":  # gymnasium reports the worker's traceback as a warning
        assert any('envs.py", line' in str(warning.message) for warning in recwarn)
