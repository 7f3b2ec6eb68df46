import signal

import pytest
import torch
from hypothesis import HealthCheck, settings
from tensorboard.summary.writer import event_file_writer

import envs
from helpers import SCRIPTS

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Event files of the same second are read in the text order of a counter, in which 10 precedes 9.
event_file_writer._global_uid = event_file_writer.AtomicCounter(10**6)
# A shell's background job ignores SIGINT, and nohup SIGHUP. The scripts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Each test starts in an empty directory of its own, with one thread and a fixed seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    envs.CREATED.clear()
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=SCRIPTS)
def script(request):
    return SCRIPTS[request.param]


@pytest.fixture
def update_calls(script, monkeypatch):
    """The inputs of each call of `update_agent`, after `args`."""
    calls = []
    update_agent = script.update_agent

    def record_update(args, *inputs, **named_inputs):
        calls.append(inputs)
        return update_agent(args, *inputs, **named_inputs)

    monkeypatch.setattr(script, "update_agent", record_update)
    return calls


@pytest.fixture
def trace_only(monkeypatch):
    """torch.compile traces and guards as usual, but generates no code, which takes far longer."""
    compile_function = torch.compile

    def compile_without_inductor(function, options, **settings):
        return compile_function(function, backend="eager", **settings)

    monkeypatch.setattr(torch, "compile", compile_without_inductor)
