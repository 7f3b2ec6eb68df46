"""The report's statistics and grouping, and that the results page matches the published curves."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

import sac
from helpers import ROOT, read_scalars, resume, train
from onefile_rl import report

TAG = "eval/episodic_return"


def make_curve(seed, points, **fields):
    fields = {"task": "T", "label": "a", "command": "python algos/sac.py"} | fields
    return report.Curve(seed=seed, steps=list(points), values=list(points.values()), **fields)


def write_run(directory, points=None, tag=TAG, **settings):
    with SummaryWriter(directory) as writer:
        for step, value in (points or {10: 1}).items():
            writer.add_scalar(tag, value, step)
    config = {"env_id": "T", "exp_name": "sac", "seed": 1} | settings
    Path(directory, "config.json").write_text(json.dumps(config))


def read_curves(tag=TAG):
    return report.read_curves((Path("runs"),), tag)


def format_rows(curves):
    return report.format_table(curves).splitlines()[2:]


def test_interquartile_mean_and_its_interval_by_hand():
    assert report.compute_iqm(np.array([100.0, 2, -50, 3, 4, 9, 0, 70])) == (2 + 3 + 4 + 9) / 4
    assert report.compute_iqm(np.array([1.0, 2, 6])) == 3  # under four seeds, nothing is trimmed
    assert np.isnan(report.compute_iqm(np.array([1.0, 2, 3, np.nan])))
    # A resampling of five seeds has 0, 1, 2, 3 or more copies of one with probability 33%, 41%,
    # 20%, 5% and 0.7%. So the 97.5th percentile has three, of which the IQM keeps two.
    values = np.array([0.0, 0, 0, 0, 30])
    assert report.compute_bootstrap_interval(values, report.compute_iqm).tolist() == [0, 20]
    assert report.compute_bootstrap_interval(values, report.compute_mean).tolist() == [0, 18]


@given(st.lists(st.integers(-1000, 1000), min_size=4, max_size=12))
def test_one_outlier_does_not_move_the_interquartile_mean(numbers):
    values = np.sort(np.array(numbers, float))
    assert report.compute_iqm(np.append(values[:-1], 1e9)) == report.compute_iqm(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([100, 200, 600], "| 3 | 300 | 300 |  | 100; 200; 600 |"),
        ([0, 0, 0, 400], "| 4 | 100 | 0 |  | 0; 0; 0; 400 |"),
        ([0, 0, 0, 0, 30], "| 5 | 6 | 0 | 0 to 20 | 0; 0; 0; 0; 30 |"),
    ],
)
def test_interval_needs_five_seeds(values, expected):
    curves = [make_curve(seed, {10: value}) for seed, value in enumerate(values)]
    assert format_rows(curves) == [f"| T | a | 10 {expected}"]
    (axes,) = report.draw_figure(curves, TAG, {}).axes
    assert bool(axes.collections) == (len(values) == 5)


def test_row_counts_only_the_seeds_measured_at_its_step():
    curves = [
        make_curve(1, {10: -1596}, label="a|b"),
        make_curve(2, {30: -82}, label="a|b"),  # first evaluated after step 10
        make_curve(3, {5: 0, 30: -200}, label="a|b"),  # evaluated on either side of step 10
    ]
    assert format_rows(curves) == [
        r"| T | a\|b | 10 | 1 | -1,596 | -1,596 |  | -1,596 |",
        r"| T | a\|b | 30 | 2 | -141 | -141 |  | -82; -200 |",
    ]
    with pytest.raises(ValueError, match="seed 1 of a on T occurs twice"):
        report.format_table([make_curve(1, {10: 0}), make_curve(1, {10: 5})])


@given(st.lists(st.sets(st.integers(1, 6), min_size=1), min_size=1, max_size=3))
def test_figure_averages_only_at_steps_that_every_seed_measured(step_sets):
    curves = [
        make_curve(seed, {step: seed + step**2 for step in sorted(steps)})
        for seed, steps in enumerate(step_sets)
    ]
    (axes,) = report.draw_figure(curves, TAG, {}).axes
    mean_seed = (len(curves) - 1) / 2
    expected = [[step, mean_seed + step**2] for step in sorted(set.intersection(*step_sets))]
    assert axes.lines[-1].get_xydata().tolist() == expected


def test_trained_runs_become_curves_labelled_by_their_differences(capsys):
    for seed in (1, 2):
        for tau in (0.1, 0.2):
            directory = f"runs/{tau}/{seed}"
            train(sac, directory, env_id="envs:Line-v0", eval_freq=10, seed=seed, tau=tau)
    capsys.readouterr()
    report.write_report(report.Args((Path("runs"),), out=Path("out/lines")))
    rows = [line.split(" | ")[1:4] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [["sac tau=0.1", "30", "2"], ["sac tau=0.2", "30", "2"]]
    last_run = json.loads(Path("out/lines.json").read_text())["runs"][-1]
    points = np.c_[last_run["steps"], last_run["values"]]
    np.testing.assert_allclose(points, read_scalars(TAG, "runs/0.2/2"), rtol=1e-4)
    assert Path("out/lines.png").stat().st_size > 5_000
    with pytest.raises(ValueError, match="no run has logged eval/typo"):
        read_curves("eval/typo")
    with pytest.raises(ValueError, match="no run in nowhere"):
        report.read_curves((Path("runs"), Path("nowhere")), TAG)


def test_settings_given_at_resume_are_not_credited_with_the_earlier_steps():
    train(sac, "runs/one", seed=1, tau=0.1)
    resume(sac, "runs/one", total_timesteps=40, seed=7)
    resume(sac, "runs/one", total_timesteps=50, tau=0.2)
    (curve,) = read_curves()
    assert curve.seed == 1
    assert curve.label == "sac tau=0.1 until step 40, then 0.2"


def test_copies_of_a_script_are_labelled_apart():
    for script in ("sac", "mine-sac"):
        write_run(f"runs/{script}__1")
        Path(f"runs/{script}__1.json").write_text(json.dumps({"script": script}))
    assert [curve.label for curve in read_curves()] == ["sac script=mine-sac", "sac script=sac"]


@pytest.mark.parametrize(
    "content", [b'{"model_type": "bert"}', b"[1]", b"", b"\xff\xfe\x00", b'{"env_id": ["a"]}']
)
def test_unrelated_json_files_are_ignored(content):
    write_run("runs/one")
    Path("runs/model/config.json").mkdir(parents=True)
    for path in ("runs/config.json", "runs/one.json"):
        Path(path).write_bytes(content)
    (curve,) = read_curves()
    assert curve.values == [1]
    assert curve.command is None


def test_run_with_a_damaged_config_is_named(capsys):
    write_run("runs/one")
    write_run("runs/two")
    Path("runs/two/config.json").write_text("{")
    assert len(read_curves()) == 1
    assert "Skipped runs/two" in capsys.readouterr().err


def test_command_is_dropped_once_the_run_is_continued_outside_its_sweep():
    write_run("runs/one")
    Path("runs/one.json").write_text('{"command": "C", "result": {"step": 10}}')
    for step, expected in [(10, "C"), (20, None)]:
        Path("runs/one/result.json").write_text(json.dumps({"step": step}))
        assert [curve.command for curve in read_curves()] == [expected]


def test_out_overwrites_only_a_report():
    write_run("runs/one")
    Path("runs/one.json").write_text('{"command": "C"}')
    with pytest.raises(ValueError, match="exists and is not a report"):
        report.write_report(report.Args((Path("runs"),), out=Path("runs/one")))
    assert Path("runs/one.json").read_text() == '{"command": "C"}'
    for _ in range(2):
        report.write_report(report.Args((Path("runs"),)))


def test_training_scalars_are_averaged_in_bins_and_empty_bins_are_left_out():
    write_run("runs/one", {2: 1, 10: 3, 11: 7, 200: 9}, "charts/episodic_return")
    (curve,) = read_curves("charts/episodic_return")
    assert curve.steps == [10, 20, 200]
    assert curve.values == [2, 7, 9]


def test_publishing_replaces_repeated_seeds_or_the_whole_file():
    path = Path("curves.json")
    metadata = {"tag": "x", "note": "N"}
    first, second, third = (make_curve(seed, {10: seed}) for seed in (1, 2, 3))
    report.write_curves(path, [first, make_curve(2, {10: -1})], metadata)
    report.publish_curves(path, [second, third], "x", replace=False)
    for curves, tag, message in [
        ([first], "y", "holds x"),
        ([make_curve(4, {10: 0}, command=None)], "x", "no recorded command"),
        ([first, first], "x", "occurs twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            report.publish_curves(path, curves, tag, replace=True)
    assert report.load_curves(path) == ([first, second, third], metadata)
    report.publish_curves(path, [second], "x", replace=True)
    assert report.load_curves(path) == ([second], metadata)


def test_publishing_needs_a_clone_and_updates_its_results_page():
    write_run("runs/one")
    Path("runs/one.json").write_text('{"command": "C", "commit": "abc", "precision": "fp32"}')
    args = report.Args((Path("runs"),), label="ours", publish="line")
    with pytest.raises(ValueError, match="needs a clone"):
        report.write_report(args, root=Path())

    Path("benchmarks/results").mkdir(parents=True)
    Path("docs").mkdir()
    Path("docs/results.md").write_text("# Mine\n")
    report.write_report(args, root=Path())
    page = Path("docs/results.md").read_text()
    assert page.startswith("# Mine\n")
    assert "(figures/line.png)" in page
    assert Path("docs/figures/line.png").exists()
    (curve,), _ = report.load_curves(Path("benchmarks/results/line.json"))
    assert (curve.label, curve.commit) == ("ours", "abc")


def test_results_page_is_current_and_every_curve_has_its_origin():
    Path("docs").mkdir()
    shutil.copy(ROOT / "docs/results.md", "docs")
    report.write_results_page(ROOT / "benchmarks/results", Path("docs"))
    assert Path("docs/results.md").read_bytes() == (ROOT / "docs/results.md").read_bytes()
    drawn_names = {path.name for path in Path("docs/figures").iterdir()}
    assert drawn_names == {path.name for path in (ROOT / "docs/figures").iterdir()}
    for path in (ROOT / "benchmarks/results").iterdir():
        curves, _ = report.load_curves(path)
        for curve in curves:
            assert all([curve.command, curve.commit, curve.precision, curve.hardware])
