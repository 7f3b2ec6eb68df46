"""Turns run directories into learning curves, and a table of their final values over seeds.

    python benchmarks/report.py runs/sweep --out runs/report
    python benchmarks/report.py runs/sweep --publish sac-1-evaluation --label SAC
    python benchmarks/report.py

The first writes runs/report.png and runs/report.json, the compact curves, and prints the table. The
second adds the curves to a file in benchmarks/results instead. The third redraws docs/results.md
and its figures from those files, as the second also does. Both need a clone of the repository.

Every value is a measurement: seeds are aggregated only at steps where each has logged the scalar.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent
GENERATED_MARKER = "<!-- benchmarks/report.py writes everything below this line. -->\n"
# Runs that differ only in these keys of config.json are repeats of one experiment.
IGNORED_SETTINGS = set(
    """seed env_id exp_name run_dir resume total_timesteps total_updates rounds eval_freq save_freq
    save_full_state capture_video plot track device num_threads compile async_envs versions hardware
    changes""".split()
)
BIN_COUNT = 20  # equal step ranges of a run, over which a training scalar is averaged
# For normal scores, the 95% bootstrap interval covers the true value 75% of the time with 3 seeds,
# 90% with 5 and 95% with 10.
MIN_SEEDS_FOR_INTERVAL = 5

type Statistic = Callable[[np.ndarray], np.ndarray]  # reduces the first axis, the seeds
# By task and label: a horizontal level, or (step, value) points.
type ReferenceScores = dict[str, dict[str, float | list[list[float]]]]


@dataclass(frozen=True)
class Args:
    """Draw learning curves, and print a table."""

    directories: tyro.conf.Positional[tuple[Path, ...]] = ()  # runs, or their parents at any depth
    tag: str = "eval/episodic_return"  # the TensorBoard scalar to report
    label: str | None = None  # the curves' name (default: each run's --exp-name)
    out: Path = Path("runs/report")  # .png and .json are appended to it
    publish: str | None = None  # add the curves to benchmarks/results/NAME.json, not to --out
    replace: bool = False  # with --publish: first remove every run that the file holds


@dataclass(kw_only=True)
class Curve:
    """One run's scalar, and its origin. The fields are the keys of a run in the JSON files."""

    task: str
    label: str
    seed: int
    command: str | None = None
    commit: str | None = None
    precision: str | None = None
    hardware: str | None = None
    steps: list[int]
    values: list[float]


# Reading runs


def read_json_object(path: Path) -> dict[str, Any]:
    """The object in `path`, or an empty one if the file is missing or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError, IsADirectoryError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def find_runs(directories: tuple[Path, ...]) -> dict[Path, dict[str, Any]]:
    """The config.json of each run at any depth, by the run's directory."""
    key_types = {"env_id": str, "exp_name": str, "seed": int}
    configs: dict[Path, dict[str, Any]] = {}
    for directory in directories:
        found_configs = {}
        for path in directory.rglob("config.json"):
            config = read_json_object(path)
            if all(isinstance(config.get(key), kind) for key, kind in key_types.items()):
                found_configs[path.parent.resolve()] = config
            elif any(path.parent.glob("events.out.tfevents.*")):
                print(f"Skipped {path.parent}: its config.json is not a run's", file=sys.stderr)
        if not found_configs:
            raise ValueError(f"there is no run in {directory}")
        configs |= found_configs
    return dict(sorted(configs.items()))


def read_sweep_record(directory: Path) -> dict[str, Any]:
    """The record that sweep.py keeps beside a run, unless the run was continued without it."""
    record = read_json_object(directory.with_name(f"{directory.name}.json"))
    result = read_json_object(directory / "result.json")
    return record if record.get("result", result) == result else {}


def read_scalar(directory: Path, tag: str) -> dict[int, float]:
    """An evaluation's values by step; for other tags, each bin's mean by the bin's last step."""
    events = EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()
    tags = events.Tags()["scalars"]
    if tag not in tags:
        return {}
    last_step = max([1, *(event.step for name in tags for event in events.Scalars(name))])
    logged_values = {event.step: event.value for event in events.Scalars(tag)}
    bins = defaultdict(list)
    for step, value in sorted(logged_values.items()):
        bin_end = math.ceil(math.ceil(step * BIN_COUNT / last_step) * last_step / BIN_COUNT)
        bins[step if tag.startswith("eval/") else bin_end].append(value)
    return {step: float(f"{np.mean(values):.5g}") for step, values in bins.items()}


def get_settings(config: dict[str, Any]) -> dict[str, str]:
    """The settings that define a run's experiment, each with its values before any --resume."""
    settings = {}
    for name in config.keys() - IGNORED_SETTINGS:
        earlier_values = [
            f"{change[name]} until step {change['step']}, then "
            for change in config.get("changes", [])
            if name in change
        ]
        settings[name] = "".join([*earlier_values, str(config[name])])
    return settings


def read_curves(directories: tuple[Path, ...], tag: str, label: str | None = None) -> list[Curve]:
    """Every run's curve. Runs of one task and name get their differing settings in their labels."""
    runs_by_label = defaultdict(list)
    curves = []
    for directory, config in find_runs(directories).items():
        points = read_scalar(directory, tag)
        if not points:
            print(f"Skipped {directory}: it has logged no {tag}", file=sys.stderr)
            continue
        # The first seed initialised the weights, whichever was given at --resume.
        seeds = [entry["seed"] for entry in [*config.get("changes", []), config] if "seed" in entry]
        record = read_sweep_record(directory)
        curve = Curve(
            task=config["env_id"],
            label=label or config["exp_name"],
            seed=seeds[0],
            command=record.get("command"),
            commit=record.get("commit"),
            precision=record.get("precision"),
            hardware=config.get("hardware"),
            steps=list(points),
            values=list(points.values()),
        )
        curves.append(curve)
        settings = get_settings(config)
        if "script" in record:  # a copy of sac.py still has the --exp-name `sac`
            settings["script"] = record["script"]
        runs_by_label[curve.task, curve.label].append((curve, settings))
    if not curves:
        raise ValueError(f"no run has logged {tag}")

    for runs in runs_by_label.values():
        for name in sorted({name for _, settings in runs for name in settings}):
            values = [settings.get(name) for _, settings in runs]
            for (curve, _), value in zip(runs, values, strict=True):
                if is_distinguishing(name, value, values):
                    curve.label += f" {name}={value}"
    return curves


def is_distinguishing(name: str, value: str | None, values: list[str | None]) -> bool:
    """Whether a run's `value` belongs in its label, given the `values` of all runs so labelled."""
    if value is None:
        return False
    if name == "script":  # unknown, rather than different, for a run that no sweep made
        return len(set(values) - {None}) > 1
    return len(set(values)) > 1 or " until step " in value


# Statistics


def compute_mean(values: np.ndarray) -> np.ndarray:
    return values.mean(0)


def compute_iqm(values: np.ndarray) -> np.ndarray:
    """The interquartile mean: without the lowest and highest quarter of seeds, rounded down."""
    trim_count = len(values) // 4
    iqm = np.sort(values, 0)[trim_count : len(values) - trim_count].mean(0)
    return np.where(np.isnan(values).any(0), np.nan, iqm)  # sorting would rank NaN the highest


def compute_bootstrap_interval(values: np.ndarray, statistic: Statistic) -> np.ndarray:
    """The 2.5th and 97.5th percentiles of `statistic` over 2,000 resamplings of the seeds."""
    indices = np.random.default_rng(0).integers(len(values), size=(len(values), 2_000))
    return np.percentile(statistic(values[indices]), [2.5, 97.5], axis=0)


def group_curves(curves: list[Curve]) -> dict[str, dict[str, list[Curve]]]:
    """By task, then by label."""
    groups: dict[str, dict[str, list[Curve]]] = {}
    for curve in curves:
        group = groups.setdefault(curve.task, {}).setdefault(curve.label, [])
        if any(other.seed == curve.seed for other in group):
            raise ValueError(f"seed {curve.seed} of {curve.label} on {curve.task} occurs twice")
        group.append(curve)
    return groups


def get_values_at(step: int, curves: list[Curve]) -> np.ndarray:
    """The value of each curve that has one at exactly `step`."""
    return np.array([x.values[x.steps.index(step)] for x in curves if step in x.steps])


# Output


def format_table(curves: list[Curve]) -> str:
    """A row for each step at which a run ends, over the seeds that were measured at that step."""
    rows = []
    for task, groups in group_curves(curves).items():
        for label, group in groups.items():
            for step in sorted({curve.steps[-1] for curve in group}):
                values = get_values_at(step, group)
                format_value = ("{:,.0f}" if (abs(values) >= 100).any() else "{:.3g}").format
                interval = ""
                if len(values) >= MIN_SEEDS_FOR_INTERVAL:
                    bounds = compute_bootstrap_interval(values, compute_iqm)
                    interval = " to ".join(map(format_value, bounds))
                cells = [
                    task,
                    label,
                    f"{step:,}",
                    str(len(values)),
                    format_value(compute_mean(values)),
                    format_value(compute_iqm(values)),
                    interval,
                    "; ".join(map(format_value, values)),
                ]
                rows.append(f"| {' | '.join(cell.replace('|', r'\|') for cell in cells)} |\n")
    header = "| task | | step | seeds | mean | IQM | IQM's 95% interval | by seed |\n"
    return "".join([header, "|---|---|" + "--:|" * 6 + "\n", *rows])


def plot_group(axes: Axes, curves: list[Curve], color: str) -> None:
    """Each seed as a thin line, and their mean at the steps where all were measured."""
    for curve in curves:
        axes.plot(curve.steps, curve.values, ".-", color=color, alpha=0.45, lw=0.7, markersize=1.5)
    steps = sorted(set.intersection(*(set(curve.steps) for curve in curves)))
    values = np.array([get_values_at(step, curves) for step in steps])
    values = values.reshape(len(steps), len(curves)).T  # (seeds, steps), even with no common step
    label = f"{curves[0].label} ({len(curves)} {'seed' if len(curves) == 1 else 'seeds'})"
    axes.plot(steps, compute_mean(values), ".-", color=color, label=label, markersize=3)
    if steps and len(curves) >= MIN_SEEDS_FOR_INTERVAL:
        low, high = compute_bootstrap_interval(values, compute_mean)
        axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)


def draw_figure(curves: list[Curve], tag: str, reference_scores: ReferenceScores) -> Figure:
    """A panel for each task."""
    groups_by_task = group_curves(curves)
    labels = list(dict.fromkeys(curve.label for curve in curves))
    column_count = min(len(groups_by_task), 3)
    row_count = math.ceil(len(groups_by_task) / column_count)
    figure = Figure((max(3.6 * column_count, 5), 3 * row_count), layout="constrained")
    for index, (task, groups) in enumerate(groups_by_task.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        for label, group in groups.items():
            plot_group(axes, group, f"C{labels.index(label)}")
        markers = cycle("x+1")
        for label, score in reference_scores.get(task, {}).items():
            if isinstance(score, list):
                axes.plot(*zip(*score, strict=True), f"k{next(markers)}", label=label)
            else:
                axes.axhline(score, color="k", linestyle=":", linewidth=1, label=label)
        axes.set_title(task, parse_math=False)
        axes.set(xlabel="step", ylabel=tag.rpartition("/")[2].replace("_", " "))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for text in axes.legend(fontsize=7).get_texts():
            text.set_parse_math(False)
    return figure


def write_curves(path: Path, curves: list[Curve], metadata: dict[str, Any]) -> None:
    """JSON, with one run on each line, so that a diff shows which runs changed."""
    lines = ",\n".join(json.dumps(asdict(curve)) for curve in curves)
    path.write_text(f'{json.dumps(metadata).removesuffix("}")}, "runs": [\n{lines}\n]}}\n')


def load_curves(path: Path) -> tuple[list[Curve], dict[str, Any]]:
    """The curves and the metadata that `write_curves` stored."""
    metadata = json.loads(path.read_bytes())
    return [Curve(**run) for run in metadata.pop("runs")], metadata


# Publishing


def publish_curves(path: Path, curves: list[Curve], tag: str, replace: bool) -> None:
    """Add curves to a results file, replacing those of the same task, label and seed, or all."""
    stored_curves, metadata = load_curves(path) if path.exists() else ([], {"tag": tag})
    if metadata["tag"] != tag:
        raise ValueError(f"{path.name} holds {metadata['tag']}; give that as --tag")
    for curve in curves:
        if not curve.command:
            raise ValueError(
                f"seed {curve.seed} of {curve.label} on {curve.task} has no recorded command; "
                "only runs that sweep.py made can be published"
            )
    group_curves(curves)  # rejects a seed that occurs twice
    all_curves = curves if replace else stored_curves + curves
    latest_curves = {(curve.task, curve.label, curve.seed): curve for curve in all_curves}
    write_curves(path, list(latest_curves.values()), metadata)


def write_results_page(results_directory: Path, docs_directory: Path) -> None:
    """Redraw docs/figures, and rewrite the generated part of docs/results.md."""
    page_path = docs_directory / "results.md"
    page, _, _ = page_path.read_text("utf-8").partition(GENERATED_MARKER)
    page += GENERATED_MARKER
    (docs_directory / "figures").mkdir(exist_ok=True)
    for path in sorted(results_directory.glob("*.json")):
        curves, metadata = load_curves(path)
        figure_path = f"figures/{path.stem}.png"
        figure = draw_figure(curves, metadata["tag"], metadata.get("marks", {}))
        figure.savefig(docs_directory / figure_path, dpi=90)
        blocks = [f"### {metadata.get('title', path.stem)}", metadata.get("note")]
        blocks.append(f"![{metadata['tag']}]({figure_path})")
        page += "".join(f"\n{block}\n" for block in blocks if block)
    page_path.write_text(page, "utf-8")


def write_report(args: Args, root: Path = ROOT) -> None:
    """`root` is the clone whose published results are rewritten."""
    results_directory = root / "benchmarks" / "results"
    if args.replace and not args.publish:
        raise ValueError("--replace needs --publish")
    if args.publish and not args.directories:
        raise ValueError("--publish needs run directories")
    if (args.publish or not args.directories) and not results_directory.is_dir():
        action = "--publish" if args.publish else "with no run directory given, the report"
        raise ValueError(
            f"{action} rewrites benchmarks/results and docs/results.md, so it needs a clone of "
            "the repository; give run directories and --out for a report of your own"
        )
    if not args.directories:
        write_results_page(results_directory, root / "docs")
        return

    curves = read_curves(args.directories, args.tag, args.label)
    print(format_table(curves), end="")
    if args.publish:
        path = results_directory / f"{args.publish.removesuffix('.json')}.json"
        publish_curves(path, curves, args.tag, args.replace)
        write_results_page(results_directory, root / "docs")
        return
    json_path = Path(f"{args.out}.json")
    if json_path.exists() and "runs" not in read_json_object(json_path):
        raise ValueError(f"{json_path} exists and is not a report; choose another --out")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    draw_figure(curves, args.tag, {}).savefig(f"{args.out}.png", dpi=90)
    write_curves(json_path, curves, {"tag": args.tag})


if __name__ == "__main__":
    try:
        write_report(tyro.cli(Args))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
