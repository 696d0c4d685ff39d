"""One table of fields gives a verb's flags, its Python function and its JSON."""

import inspect
import subprocess
import sys

import palmette
import pytest
from palmette._verb_table import VERBS
from support import ROOT, questions, refusal, result, run, write_lines
from training import EXAMPLES


@pytest.mark.parametrize("verb", VERBS, ids=lambda verb: verb.function or verb.name)
def test_every_field_is_a_flag_and_a_keyword(verb):
    shown = run(verb.name, "--help").stdout
    keywords = inspect.signature(getattr(palmette, verb.function)).parameters if verb.function else None
    for field in verb.fields:
        assert field["front_end"] == "python" or field["flag"].split(",")[-1] in shown
        assert keywords is None or (field["name"] in keywords) == (field["front_end"] != "command")


def test_the_results_have_the_declared_fields(trained, text, tmp_path):
    (tmp_path / "trace.txt").write_text("1\n2\n1\n3\n")
    results = {
        "train": palmette.train(EXAMPLES / "spirals.toml", tmp_path / "run", settings={"train.steps": 2}),
        "prune_model": palmette.prune_model(trained, tmp_path / "pruned", calibration=text, samples=4, window=32),
        "pack_model": palmette.pack_model(tmp_path / "pruned", tmp_path / "packed"),
        "unpack_model": palmette.unpack_model(tmp_path / "packed", tmp_path / "unpacked"),
        "generate": palmette.generate(trained, "The", tokens=2),
        "evaluate": palmette.evaluate(trained, text, windows=1),
        "evaluate_choices": palmette.evaluate_choices(trained, write_lines(tmp_path / "q.jsonl", questions(2))),
        "replay_traces": palmette.replay_traces(tmp_path / "trace.txt", size=2, policy="lru"),
        "serve_tasks": palmette.serve_tasks([[0, 1], [1, 0]]),
    }
    plain = {"int": int, "float": float, "str": str, "bool": bool, "list": list, "dict": dict}
    for verb in (verb for verb in VERBS if verb.function in results):
        found = results[verb.function]
        assert {name for name, _, always in verb.results if always} <= found.keys() <= {r[0] for r in verb.results}
        for name, kind, _ in verb.results:
            assert name not in found or isinstance(found[name], plain.get(kind.split("[")[0], object)), name


def test_the_released_ways_to_call_still_bind():
    for function, positional in {
        palmette.train: ["config", "output"],
        palmette.plan: ["source"],
        palmette.predict: ["run", "points"],
        palmette.prune_model: ["model", "output"],
        palmette.evaluate: ["model", "text"],
        palmette.generate: ["model", "prompts"],
        palmette.replay_traces: ["traces"],
        palmette.tune: [],
    }.items():
        parameters = inspect.signature(function).parameters.values()
        assert [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == positional


def test_a_wrong_keyword_or_type_is_named():
    with pytest.raises(TypeError, match=r"evaluate\(\) .*'windoes'"):
        palmette.evaluate("model", "text", windoes=3)
    with pytest.raises(TypeError, match="windows cannot be 'many'"):
        palmette.evaluate("model", "text", windows="many")


def test_the_given_flags_choose_a_form():
    assert "eval needs --text FILE or --choices FILE" in refusal("eval", "model")
    assert "--choices excludes --window" in refusal("eval", "model", "--choices", "q.jsonl", "--window", 8)


def test_tasks_lists_each_kinds_keys_with_the_defaults_of_its_recipe():
    (kind,) = result("tasks", "classify")["tasks"]
    assert {option["name"]: option["default"] for option in kind["model"]}["width"] == 64
    assert [option["name"] for option in kind["task"] if option.get("names_files")][:2] == ["inputs", "labels"]
    assert "Did you mean 'regress'" in refusal("tasks", "regres")


@pytest.mark.slow
def test_the_stubs_type_keywords_and_results(tmp_path):
    (tmp_path / "use.py").write_text(
        "import palmette\n"
        "good: float = palmette.evaluate('m', 't', windows=2)['perplexity']\n"
        "palmette.evaluate('m', 't', windows='2')\n"
        "palmette.evaluate('m', 't')['perplexities']\n"
    )
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nmypy_path = {ROOT / 'build' / 'python'}\nfollow_imports = silent\n"
        "[mypy-torch.*,transformers.*,numpy.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    words = [sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports", "use.py"]
    printed = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in printed.splitlines() if ": error:" in line] == ["3", "4"], printed
