import sys
from ctypes.util import find_library
from functools import partial
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

import sac
from helpers import assert_same_state, build_args, build_argv, run_python, train
from onefile_rl.extras.video import make_render_env


def assert_frames_change(path):
    with imageio.get_reader(path) as video:
        frames = list(video.iter_data())
    assert len(frames) >= 2
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 30


def test_each_evaluation_is_recorded_and_training_is_unchanged(script):
    train(script, "recorded", eval_freq=20, capture_video=True)
    for step in (20, 30):
        assert_frames_change(f"recorded/videos/step-{step}.mp4")
    train(script, "plain")
    assert_same_state("recorded", "plain")


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Hopper-v5"])
def test_real_renderers_with_no_display(env_id):
    changes = {"env_id": env_id, "env_kwargs": {"max_episode_steps": 12}, "eval_freq": 20}
    process = run_python(
        sac.__file__, *build_argv(sac, run_dir="run", capture_video=True, **changes), DISPLAY=""
    )
    if env_id == "Hopper-v5" and process.returncode and not find_library("OSMesa"):
        assert "apt install libosmesa6" in process.stderr
        assert "Traceback" not in process.stderr
        assert not Path("run").exists()
    else:
        assert process.returncode == 0, process.stderr
        assert_frames_change("run/videos/step-20.mp4")
        assert_frames_change("run/videos/step-30.mp4")


@pytest.mark.parametrize(("chosen", "camera"), [({}, 0), ({"camera_id": -1}, -1)])
def test_the_camera_follows_the_body_unless_one_is_chosen(chosen, camera):
    args = build_args(sac, env_id="Hopper-v5", env_kwargs=chosen)
    simulator = make_render_env(partial(sac.make_env, args)).unwrapped
    assert simulator.model.camera(0).name == "track"
    assert simulator.mujoco_renderer.camera_id == camera


@pytest.mark.parametrize(
    ("module", "option", "advice"),
    [
        ("imageio.v2", "capture_video", "install imageio-ffmpeg"),
        ("wandb", "track", "install wandb"),
    ],
)
def test_a_missing_package_is_named_at_start_up(script, monkeypatch, module, option, advice):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(script.RunError, match=advice):
        train(script, **{option: True})
    assert not list(Path("run").glob("[!.]*"))


def test_resumed_run_continues_the_same_wandb_run_by_step():
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    argv = build_argv(sac, run_dir="run", track=True, exp_name="tracked-run")
    process = run_python(sac.__file__, *argv, **offline)
    assert process.stdout.splitlines()[-1] == "Results are in run"
    argv = ["--resume", "run", "--total-timesteps", "40"]
    run_python(sac.__file__, *argv, **offline).check_returncode()

    records = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    run_id = Path("run/wandb.txt").read_text()
    assert [record.name for record in records] == [f"run-{run_id}.wandb"] * 2
    for record in records:
        for text in (b"tracked-run", b"charts/episodic_return", b"losses/qf_loss", b"global_step"):
            assert text in record.read_bytes()


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs OSMesa")
def test_osmesa_and_the_compiler_share_a_process():
    argv = build_argv(sac, env_id="Hopper-v5", compile=True)
    environment = {"MUJOCO_GL": "osmesa", "CXX": "no-such-g++"}  # importing it is enough
    run_python(sac.__file__, *argv, **environment).check_returncode()
