"""Pruned folders in llama.cpp and lm-eval, which come from the environment of tests/runtimes.yml."""

import json
import shutil
import subprocess
from pathlib import Path

import palmette
import pytest
from support import hub_model, load, programs_of, questions, random_model, shared, write_lines
from transformers import AutoTokenizer

pytestmark = pytest.mark.slow


def call(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def programs():
    return programs_of("PALMETTE_RUNTIMES")


def gpt2(folder):
    """Saved again, since llama.cpp has no place for the causal masks in the hub's file."""
    source = hub_model("distilbert/distilgpt2")
    load(source).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def small_llama(folder):
    """Random, with a real tokenizer, which adds a start token."""
    model = random_model(
        "llama",
        vocab_size=32000,
        hidden_size=128,
        intermediate_size=256,
        max_position_embeddings=256,
        bos_token_id=1,
        eos_token_id=2,
    )
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(shared(f"data/tokenizers/tinyllama/{name}"), folder / name)
    return folder


KINDS = ["gpt2-row", "gpt2-channels", "llama-channels"]


@pytest.fixture(scope="module")
def folders(programs, text, tmp_path_factory):
    root = tmp_path_factory.mktemp("runtimes")
    dense = {"gpt2": gpt2(root / "gpt2"), "llama": small_llama(root / "llama")}
    data = {"calibration": text, "samples": 4, "held_out": 1, "window": 128}
    for kind in KINDS:
        family, pattern = kind.split("-")
        palmette.prune_model(dense[family], root / kind, method="wanda", pattern=pattern, sparsity=0.125, **data)
    yield [root / kind for kind in KINDS]
    shutil.rmtree(root)


def test_llama_cpp_continues_a_prompt_alike_and_quantises(programs, folders, tmp_path):
    def continued(file):
        flags = ["-n", 8, "--temp", 0, "-no-cnv", "--no-display-prompt", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        return call(programs / "llama-completion", "-m", file, "-p", prompt, *flags).strip()

    prompt, whole, quantised = "a, b, c, d,", tmp_path / "m.gguf", tmp_path / "q.gguf"
    for pruned in folders:
        call(programs / "python", "-I", Path(__file__).with_name("write_gguf.py"), pruned, whole)
        expected = palmette.generate(pruned, prompt, tokens=8)["text"].strip()
        assert continued(whole) == expected, pruned
        call(programs / "llama-quantize", whole, quantised, "q8_0")
        assert continued(quantised)[:3] == expected[:3], pruned  # Rounding may change later tokens.
        whole.unlink()


def test_lm_eval_gives_the_same_likelihoods_and_accuracies(programs, folders, tmp_path):
    asked = write_lines(tmp_path / "q.jsonl", questions(12))
    printed = call(programs / "python", "-I", Path(__file__).with_name("ask_lm_eval.py"), asked, *folders)
    for pruned, theirs in zip(folders, json.loads(printed.splitlines()[-1]), strict=True):
        ours = palmette.evaluate_choices(pruned, asked)
        for found, expected in zip(ours["log_likelihoods"], theirs["log_likelihoods"], strict=True):
            assert found == pytest.approx(expected, rel=1e-3)
        assert [ours[key] for key in ("accuracy", "normalized_accuracy", "standard_error")] == pytest.approx(
            [theirs[f"{key},none"] for key in ("acc", "acc_norm", "acc_stderr")]
        )
