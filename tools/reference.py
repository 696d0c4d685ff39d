"""Writes docs/reference/ from the registries of methods, tasks and verbs: ./run exec python tools/reference.py"""

import itertools
import json
import subprocess
from pathlib import Path
from typing import Any

import palmette
from palmette._verb_table import VERBS, Verb

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
FAMILIES = {
    "optimizer": "Optimizers",
    "solver": "Solvers",
    "parallel": "Training on several ranks",
    "schedule": "Pipeline schedules",
    "prune": "Making a mask",
    "refine": "Refining a mask",
    "round": "Rounding to a grid",
    "allocate": "Allocating sparsity",
    "recover": "Recovering blocks",
    "gradual": "Pruning during training",
    "cache": "Cache policies",
    "predictor": "Predictors of requests",
    "mts": "Metrical task systems",
}
FIDELITY = {
    "code": "Matched to reference code.",
    "invariant": "Matched to an invariant.",
    "reconstructed": "Reconstructed from its description.",
}
METHODS = """\
This page lists every method and its options, as `palmette methods` does. The guides on
[update rules](../guides/optimizers.md), [solvers](../guides/solvers.md), [several ranks](../guides/distributed.md),
[pipelines](../guides/pipelines.md), [pruning](../guides/pruning-methods.md) and [caches](../guides/caching.md) explain
them.

Each method states its fidelity, which is how closely it is known to follow its source.

- **Matched to reference code:** a test holds it to the results of the authors' code, or of a standard implementation.
- **Matched to an invariant:** a test holds it to a property that it must have, or to an independent calculation.
- **Reconstructed:** it was rebuilt from a description that leaves parts open.

| Options of | From the command | From Python |
|---|---|---|
| an optimizer or a solver | `--set optimizer.OPTION=VALUE`, or the config's `[optimizer]` | keywords of its class |
| a method on several ranks | `--set parallel.OPTION=VALUE`, or `[parallel]` | keywords of `DistributedOptimizer` |
| a schedule | the same | keywords of `Pipeline` |
| a gradual method | `--set sparse.OPTION=VALUE`, or `[sparse]` | keywords of `SparseTraining` |
| any other method | `--set METHOD.OPTION=VALUE` | `settings={"METHOD.OPTION": VALUE}` |
"""
TASKS = """\
This page lists the keys of `[task]`, `[model]` and `[train]` for each `task.kind`, as `palmette tasks KIND` does. The
defaults are those under the task's usual optimizer. A task may choose some of them by its data, as its guide explains,
and the run's report shows the values that were used. A key that would have no effect is refused.
"""
COMMANDS = """\
This page lists every command with its flags, as `--help` does. Defaults stand in square brackets. Where a command has
a Python function, the table also gives each flag's keyword. [The guide](../guides/command.md) explains output and exit
status.

Every command takes `--json`. Those that run a job also take `--threads N` and `-q,--quiet`, or in Python `threads` and
`progress`.
"""


def listing(verb: str) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = json.loads(subprocess.check_output(["palmette", verb, "--json"]))[verb]
    return entries


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def allowed(option: dict[str, Any]) -> str:
    if option.get("choices"):
        return ", ".join(f"`{choice}`" for choice in option["choices"])
    if isinstance(option["default"], bool | str):
        return "a path" if option.get("names_files") else ""
    if option.get("min") is None:
        return ""
    return f"{option['min']:g} or more" if option.get("max") is None else f"{option['min']:g} to {option['max']:g}"


def option_table(title: str, options: list[dict[str, Any]], prefix: str = "") -> list[str]:
    rows = [[f"`{prefix}{o['name']}`", f"`{json.dumps(o['default'])}`", allowed(o), o["help"]] for o in options]
    return [table([title, "Default", "Values", "Meaning"], rows)] if rows else []


def method_parts(method: dict[str, Any]) -> list[str]:
    classes = {getattr(palmette.optim, name)._method: name for name in palmette.optim.__all__ if name != "Level"}
    python = f" In Python: `palmette.optim.{classes[method['name']]}`." if method["name"] in classes else ""
    return [
        f"### {method['name']}\n",
        f"{method['summary']} {method['paper'].rstrip('.')}.{python}\n",
        f"**{FIDELITY[method['fidelity']]}** {method['evidence']}\n",
        *option_table("Option", method["options"]),
    ]


def methods_page() -> list[str]:
    methods = sorted(listing("methods"), key=lambda method: list(FAMILIES).index(method["family"]))
    parts = [METHODS]
    for family, members in itertools.groupby(methods, lambda method: method["family"]):
        parts += [f"## {FAMILIES[family]}\n", *itertools.chain.from_iterable(map(method_parts, members))]
    return parts


def tasks_page() -> list[str]:
    parts = [TASKS]
    for kind in listing("tasks"):
        facts = [kind["summary"], f"Its usual optimizer is `{kind['optimizer']}`."]
        facts += ["It can be [pruned while it trains](../guides/sparse-training.md)."] if kind["sparse"] else []
        tables = ", ".join(f"`task.{name}`" for name in kind["tables"])
        facts += [f"These keys hold tables of names: {tables}."] if tables else []
        options = [o | {"name": f"{section}.{o['name']}"} for section in ("task", "model") for o in kind[section]]
        parts += [f"## {kind['name']}\n", " ".join(facts) + "\n", *option_table("Key", options)]
        parts += ["<details><summary>The keys of [train]</summary>\n", *option_table("Key", kind["train"], "train.")]
        parts += ["</details>\n"]
    return parts


def verb_parts(verb: Verb) -> list[str]:
    def flag(field: dict[str, str]) -> str:
        negation = f", `--no-{field['flag'][2:]}`" if field["type"] == "switch" else ""
        return f"`{field['flag']} {field['placeholder']}".rstrip() + f"`{negation}" if field["flag"] else ""

    def keyword(field: dict[str, str]) -> str:
        return f"`{field['name']}`" if verb.function and field["front_end"] != "command" else ""

    def meaning(field: dict[str, str]) -> str:
        return field["help"] + ("" if field["need"] in ("optional", "leading") else " (required)")

    rows = [[flag(field), keyword(field), meaning(field)] for field in verb.fields]
    rows += [["`--ranks N`", "`group`", "The processes that work together"]] if verb.on_ranks else []
    python = f" In Python: `palmette.{verb.function}`." if verb.function else ""
    results = ", ".join(f"`{name}`" for name, _, _ in sorted(verb.results))
    return [f"{verb.summary}.{python}\n", table(["Flag", "Keyword", "Meaning"], rows), f"Its JSON has {results}.\n"]


def commands_page() -> list[str]:
    parts = [COMMANDS]
    for name, forms in itertools.groupby(VERBS, lambda verb: verb.name):
        parts += [f"## {name}\n", *itertools.chain.from_iterable(map(verb_parts, forms))]
    return parts


def pages() -> dict[Path, str]:
    bodies = {"methods": methods_page(), "tasks": tasks_page(), "commands": commands_page()}
    note = "<!-- Generated by tools/reference.py. -->\n"
    return {FOLDER / f"{name}.md": "\n".join([f"# {name.title()}\n", note, *parts]) for name, parts in bodies.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
