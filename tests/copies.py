"""Keeps the definitions that the scripts share identical: `python tests/copies.py` rewrites them.

A top-level name belongs to the first script of OWNERS that defines it. Every later definition is a
copy, unless OWN lists it or BORROWED gives it another owner. Edit the owner, then run this file.
"""

import ast
import sys
from pathlib import Path

ALGOS = Path(__file__).parent.parent / "algos"
OWNERS = ["sac", "diayn", "ddpg", "bc_dagger", "girm", "mapo"]
EVERY_SCRIPTS_OWN = {
    *("ALGORITHM", "FIXED_SETTINGS", "Args", "Agent", "Batch"),
    *("update_agent", "select_action", "validate_args", "train"),
}
OWN = {
    "diayn": {
        *("ReplayBuffer", "ScaleAction", "evaluate_agent", "format_result", "log_evaluation"),
        *("store_transitions", "export_policy", "evaluate_checkpoint"),
    },
    "ddpg": {"PAPER_SETTINGS", "build_hidden_layers", "compute_critic_loss", "compute_actor_loss"},
    "bc_dagger": {
        *("Normalizer", "ReplayBuffer", "ScaleAction", "probe_env", "evaluate_agent"),
        *("format_result", "save_checkpoint", "restore_checkpoint", "export_policy"),
        *("evaluate_checkpoint", "main"),
    },
    "girm": {
        *("evaluate_agent", "format_result", "build_agent", "save_checkpoint"),
        *("restore_checkpoint", "export_policy", "evaluate_checkpoint"),
    },
    "mapo": {
        *("evaluate_agent", "format_result", "log_evaluation", "make_env", "select_bf16", "is_due"),
        *("save_checkpoint", "restore_checkpoint", "export_policy", "evaluate_checkpoint", "main"),
    },
}
BORROWED = {  # (script, name): owner
    ("bc_dagger", "select_bf16"): "mapo",
    ("girm", "ScaleAction"): "bc_dagger",
    ("girm", "main"): "bc_dagger",
}


def get_definitions(source):
    """The source text of each top-level function, class and constant, by name."""
    lines, found = source.splitlines(keepends=True), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            found[node.name] = "".join(lines[first - 1 : node.end_lineno])
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = "".join(lines[node.lineno - 1 : node.end_lineno])
    return found


def find_differences(directory=ALGOS):
    """Yield (script, name, its text, the owner's text) wherever the two differ."""
    found = {
        script: get_definitions((directory / f"{script}.py").read_text("utf-8"))
        for script in OWNERS
    }
    for script, texts in found.items():
        for name, text in texts.items():
            owner = BORROWED.get((script, name)) or next(s for s in OWNERS if name in found[s])
            if text != found[owner][name]:
                yield script, name, text, found[owner][name]


def find_stale_copies(directory=ALGOS):
    return [
        d
        for d in find_differences(directory)
        if d[1] not in EVERY_SCRIPTS_OWN | OWN.get(d[0], set())
    ]


def rewrite_copies(directory=ALGOS, scripts=OWNERS):
    for script, name, text, original in find_stale_copies(directory):
        if script not in scripts:
            continue
        path = directory / f"{script}.py"
        path.write_text(path.read_text("utf-8").replace("\n" + text, "\n" + original), "utf-8")
        print(f"{path.name}: rewrote {name}")


if __name__ == "__main__":
    rewrite_copies(scripts=sys.argv[1:] or OWNERS)
