"""Pruned folders in llama.cpp and lm-eval, as docs/runtimes.md describes."""

import json
import os
import subprocess
from pathlib import Path

import palmette
import pytest
from support import hub_model, questions, shared, write_lines


def setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def call(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def python():
    return setting("PALMETTE_PEER_PYTHON")


@pytest.fixture(scope="module", params=["row", "channels"])
def pruned(request, python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtimes") / "pruned"
    hub_model("openai-community/gpt2")
    data = {"calibration": shared("data/text/wiki.valid.raw"), "samples": 4, "held_out": 1, "window": 128}
    palmette.prune_model("openai-community/gpt2", folder, method="wanda", pattern=request.param, sparsity=0.125, **data)
    return folder


def test_llama_cpp_continues_a_prompt_alike(python, pruned, tmp_path):
    checkout = Path(setting("PALMETTE_LLAMA_CPP"))
    built = checkout / "build" / "bin" / "llama-completion"
    call(python, checkout / "convert_hf_to_gguf.py", pruned, "--outfile", tmp_path / "m.gguf", "--outtype", "f32")
    prompt = "Monday, Tuesday, Wednesday,"
    flags = ["-n", 12, "--temp", 0, "-no-cnv", "--no-display-prompt", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    text = call(built if built.exists() else built.name, "-m", tmp_path / "m.gguf", "-p", prompt, *flags)
    assert text.strip() == palmette.generate(pruned, prompt, tokens=12)["text"].strip()


def test_lm_eval_gives_the_same_likelihoods_and_accuracies(python, pruned, tmp_path):
    asked = write_lines(tmp_path / "q.jsonl", questions(12))
    task = {
        "task": "pears",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(asked)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "pears.yaml").write_text(json.dumps(task))
    model = ["--model", "hf", "--model_args", f"pretrained={pruned}", "--device", "cpu"]
    call(
        python, "-m", "lm_eval", *model, "--include_path", tmp_path, "--tasks", "pears", "--log_samples", "-o", tmp_path
    )
    theirs = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]["pears"]
    samples = map(json.loads, next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines())
    ours = palmette.evaluate_choices(pruned, asked)
    for sample, likelihoods in zip(samples, ours["log_likelihoods"], strict=True):
        assert likelihoods == pytest.approx([float(value) for value, _ in sample["filtered_resps"]], rel=1e-3)
    assert [ours[key] for key in ("accuracy", "normalized_accuracy", "standard_error")] == pytest.approx(
        [theirs[f"{key},none"] for key in ("acc", "acc_norm", "acc_stderr")]
    )
