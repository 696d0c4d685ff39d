"""`palmette compress`: its budgets, its packed output, its record and its refusals."""

import copy
import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import palmette
import pytest
import torch
from safetensors import safe_open
from support import ROOT, edit_json, files, load, random_model, refusal, result, run, save, tensors, windows_of
from test_families import CASES, saved

BRIEF = ["--samples", 8, "--window", 32]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A Llama that is wide enough for its matrices to make up most of its file. Its blocks matter unequally."""
    model = random_model("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=3)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(1 if parameter.dim() == 1 or "embed" in name else (0.1 if ".1." in name else 0.4))
    return save(model, tmp_path_factory.mktemp("wide"))


@torch.no_grad()
def divergence(dense, other, windows):
    p, q = dense(windows).logits[:, :-1].log_softmax(2), other(windows).logits[:, :-1].log_softmax(2)
    return (p.exp() * (p - q)).sum(2).mean().item()


def test_a_budget_is_met_closely_and_more_bits_lose_less(wide, data, tmp_path):
    found = [result("compress", wide, "-o", tmp_path / str(b), "--bits", b, *data) for b in (3.1, 4, 5.5)]
    for bits, own in zip((3.1, 4, 5.5), found, strict=True):
        size = (tmp_path / str(bits) / "packed.safetensors").stat().st_size
        assert own["bytes"] == size and own["bits_per_weight"] == 8 * size / own["model"]["parameters"]
        assert bits - 0.1 < own["bits_per_weight"] <= bits and own["kl"] < own["plain_kl"] / 2
        assert len({layer["type"] for layer in own["layers"]}) > 1
    assert found[0]["kl"] > 2 * found[1]["kl"] > 4 * found[2]["kl"]


@pytest.mark.parametrize(("size", "most"), [("0.3MB", 300_000), ("280 KiB", 286_720), (310_000, 310_000)])
def test_a_size_in_any_unit(size, most, wide, text, tmp_path):
    found = palmette.compress_model(wide, tmp_path / "out", size=size, calibration=text, samples=4, window=32)
    assert found["settings"]["size"] == most and 0.97 * most < found["bytes"] <= most


def test_the_divergence_is_that_of_the_unpacked_weights_in_transformers(wide, data, unseen, tmp_path):
    found = result(
        "compress", wide, "-o", tmp_path / "out", "--bits", 3.2, *data, "--eval", unseen, "--eval-windows", 12
    )
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    windows = windows_of(wide, unseen.read_text(encoding="utf-8"), 32)[:12]
    expected = divergence(load(wide), load(tmp_path / "plain"), windows)
    assert found["kl"] == pytest.approx(expected, rel=1e-2)
    assert sum(layer["estimated_kl"] for layer in found["layers"]) == pytest.approx(expected, rel=3)
    # The kernels also round the inputs.
    assert divergence(load(tmp_path / "plain"), palmette.load_packed(tmp_path / "out"), windows) < 0.1 * expected
    greedy = [palmette.generate(tmp_path / name, "The pear", tokens=3)["ids"] for name in ("out", "plain")]
    assert greedy[0] == greedy[1]


def test_the_model_writes_many_short_texts_and_is_scored_on_long_ones(unseen, tmp_path):
    model = save(random_model("llama", max_position_embeddings=512), tmp_path / "model")
    found = result(
        "compress", model, "-o", tmp_path / "out", "--type", "P4", "--samples", 2, "--eval", unseen, "--eval-windows", 1
    )
    assert (found["settings"]["samples"], found["settings"]["window"], found["tokens"]) == (8, 128, 511)


def test_choosing_types_and_aiming_each_lower_the_divergence(wide, text, unseen, tmp_path):
    def compressed(name, *flags):
        words = ["--calibration", text, "--samples", 64, "--window", 32, "--eval", unseen]
        return result("compress", wide, "-o", tmp_path / name, *words, *flags)

    unaimed, uniform = compressed("unaimed", "--type", "P3", "--no-recover"), compressed("uniform", "--type", "P3")
    assert uniform["kl"] < 0.9 * unaimed["kl"]
    assert compressed("chosen", "--size", uniform["bytes"])["kl"] < 0.9 * uniform["kl"]
    assert {layer["kind"]: layer["type"] for layer in uniform["layers"] if layer["block"] < 0} == {
        "embedding": "P3",
        "output": "P6",
    }


def test_a_first_token_whose_embedding_is_zero_does_not_rule_the_budget(wide, tmp_path):
    """transformers makes such a row when the first token also pads."""
    model = load(wide)
    model.model.embed_tokens.weight.data[model.config.bos_token_id] = 0
    usual, found = (
        result("compress", own, "-o", tmp_path / str(i), "--bits", 4.5, "--samples", 16, "--window", 32)
        for i, own in enumerate((wide, save(model, tmp_path / "zero")))
    )
    assert found["kl"] < 1.5 * usual["kl"] and sum(layer["estimated_kl"] for layer in found["layers"]) < 5 * found["kl"]


def test_a_text_that_is_too_narrow_to_calibrate_on_is_pointed_out(wide, tmp_path):
    (text := tmp_path / "same.txt").write_text("a\n" * 4000)
    found = result("compress", wide, "-o", tmp_path / "out", "--bits", 4, "--calibration", text, *BRIEF)
    assert "worse than plain rounding" in found["verdict"]


def test_max_kl_is_never_exceeded(wide, data, tmp_path):
    loose, tight = (result("compress", wide, "-o", tmp_path / str(k), "--max-kl", k, *data) for k in (0.03, 2e-3))
    assert 0.01 < loose["kl"] <= 0.03 and tight["kl"] <= 2e-3 and loose["bytes"] < tight["bytes"]
    message = refusal("compress", wide, "-o", tmp_path / "never", "--max-kl", 1e-12, *data, status=1)
    assert "the finest types of this format give" in message and not list(tmp_path.glob("never*"))


@pytest.mark.parametrize("case", [*CASES, "gpt2", "opt"])
def test_every_family_compresses_without_data(case, tmp_path):
    own = {"word_embed_proj_dim": 16, "do_layer_norm_before": False} if case == "opt" else {}
    folder = saved(case, tmp_path / "model") if case in CASES else save(random_model(case, **own), tmp_path / "model")
    found = result("compress", folder, "-o", tmp_path / "out", "--type", "P6", *BRIEF)
    assert 0 < found["kl"] < 0.02 and found["kl"] < 1.2 * found["plain_kl"]


def test_a_chat_model_is_calibrated_and_judged_in_its_template(model, tmp_path):
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}The"
    plain = result("compress", model, "-o", tmp_path / "plain", "--type", "P4", *BRIEF)
    edit_json(model / "tokenizer_config.json", chat_template=template)
    found = result("compress", model, "-o", tmp_path / "chat", "--type", "P4", *BRIEF)
    assert [text["kind"] for text in plain["texts"]] == ["prose", "code"]
    assert [text["kind"] for text in found["texts"]] == ["prose", "code", "chat"]
    assert files(tmp_path / "plain")[Path("packed.safetensors")] != files(tmp_path / "chat")[Path("packed.safetensors")]
    answer = found["answers"][-2]
    turns = [{"role": "user", "content": answer["prompt"]}]
    assert answer["dense"].strip().startswith(palmette.generate(model, messages=turns, tokens=8)["text"].strip())


@pytest.mark.parametrize("budget", [["--type", "P8"], ["--type", "M3"], ["--bits", 3.7]], ids=str)
def test_pruning_and_rounding_in_one_run(budget, wide, data, tmp_path):
    result("compress", wide, "-o", tmp_path / "out", *budget, "--pattern", "2:4", "--method", "wanda+gptq", *data)
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    matrices = [x for name, x in tensors(tmp_path / "plain").items() if name.endswith("_proj.weight")]
    assert len(matrices) == 21 and all(x.view(-1, 4).ne(0).sum(1).max() == 2 for x in matrices)


@pytest.mark.parametrize("equal", [True, False])
def test_a_tied_config_whose_files_hold_both_tables(equal, data, tmp_path):
    model = random_model("llama", hidden_size=64, intermediate_size=64)
    if equal:
        model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    folder = save(model, tmp_path / "m", max_shard_size="200kB")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    found = result("compress", folder, "-o", tmp_path / "out", "--type", "P4", *data)
    assert found["model"]["parameters"] == model.num_parameters() - equal * model.lm_head.weight.numel()
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    windows = torch.arange(64).view(2, -1)
    assert divergence(load(tmp_path / "plain"), palmette.load_packed(tmp_path / "out"), windows) < 0.1 * found["kl"]


def test_a_pruned_model_keeps_its_zeros(wide, data, tmp_path):
    result("prune", wide, "-o", tmp_path / "pruned", "--method", "wanda", *data)
    result("compress", tmp_path / "pruned", "-o", tmp_path / "out", "--type", "P8", *data)
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    assert all(
        tensors(tmp_path / "plain")[name][x == 0].eq(0).all() for name, x in tensors(tmp_path / "pruned").items()
    )


def test_masks_are_chosen_where_they_pay(wide, data, tmp_path):
    result("prune", wide, "-o", tmp_path / "pruned", "--method", "wanda", "--sparsity", 0.7, *data)
    found = result("compress", tmp_path / "pruned", "-o", tmp_path / "out", "--bits", 3.5, *data)
    dense = result("compress", tmp_path / "pruned", "-o", tmp_path / "dense", "--type", "P3", *data)
    blocks = [layer for layer in found["layers"] if layer["block"] >= 0]
    assert all(layer["type"][0] == "M" and layer["masked"] == pytest.approx(0.7, abs=0.01) for layer in blocks)
    assert found["bytes"] < dense["bytes"] and found["kl"] < dense["kl"] / 2
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    windows = torch.arange(64).view(2, -1)
    assert divergence(load(tmp_path / "plain"), palmette.load_packed(tmp_path / "out"), windows) < 0.2 * found["kl"]


def test_plain_rounding_after_aiming_keeps_the_zeros(wide, data, tmp_path):
    result("prune", wide, "-o", tmp_path / "pruned", "--method", "wanda", "--sparsity", 0.6, *data)
    result("compress", tmp_path / "pruned", "-o", tmp_path / "out", "--type", "M3", "--method", "grid-search", *data)
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    before, after = tensors(tmp_path / "pruned"), tensors(tmp_path / "plain")
    assert not any(after[name][before[name] == 0].any() for name in before if name.endswith("_proj.weight"))


def test_masks_go_below_two_bits(wide, data, tmp_path):
    found = result("compress", wide, "-o", tmp_path / "out", "--bits", 2.4, *data)
    least = [layer for layer in found["layers"] if layer["block"] == 1]
    assert all(layer["type"] == "M2" and 8 * layer["bytes"] / layer["weights"] < 2 for layer in least)
    assert found["bits_per_weight"] <= 2.4 and found["kl"] < found["plain_kl"]


def test_prune_says_when_rounding_alone_is_better(trained, data, tmp_path):
    flags = ["--sparsity", 0.7, "--pack", "--weights", "bfloat16", "--method", "wanda"]
    found = result("prune", trained, "-o", tmp_path / "out", *flags, *data)
    assert found["rounded_perplexity"] == pytest.approx(found["dense_perplexity"], rel=0.05)
    assert (
        found["rounded_perplexity"] < found["perplexity"]
        and "`palmette compress` would be the better" in found["verdict"]
    )


def documented_reader():
    page = (ROOT / "docs/guides/packing.md").read_text()
    exec(next(part for part in page.split("```") if "def read_codes" in part).removeprefix("python"), scope := {})
    return scope["read_codes"]


def test_the_commonest_tokens_keep_more_bits(data, tmp_path):
    """The text has only the first tokens of this vocabulary, and the model predicts no others."""
    model = random_model("llama", hidden_size=64, intermediate_size=64, vocab_size=8000)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 3
        model.lm_head.weight[600:, 0] = -1
    folder, out = save(model, tmp_path / "m"), tmp_path / "out"
    found = result("compress", folder, "-o", out, "--bits", 3.2, *data)
    head = next(layer for layer in found["layers"] if layer["kind"] == "output")
    assert head["type"].endswith("+P6") and 600 <= head["leading"] < 1400 and found["bits_per_weight"] <= 3.2
    result("unpack", out, "-o", tmp_path / "plain")
    weight = tensors(tmp_path / "plain")["lm_head.weight"]
    assert torch.allclose(documented_reader()(out / "packed.safetensors", "lm_head.weight"), weight, atol=1e-5)
    errors = (weight - model.lm_head.weight).norm(dim=1)
    assert errors[: head["leading"]].mean() < errors[head["leading"] :].mean() / 3
    windows, packed = torch.arange(64).view(2, -1), copy.deepcopy(palmette.load_packed(out))
    assert divergence(load(tmp_path / "plain"), packed, windows) < 0.2 * found["kl"]


def test_the_documented_reader_and_the_stored_sample_of_version_2(tmp_path):
    sample = ROOT / "tests/fixtures/packed-v2"
    result("unpack", sample, "-o", tmp_path / "plain")
    with safe_open(sample / "packed.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "2"
        coded = {key.removesuffix(".levels") for key in file.keys() if key.endswith(".levels")}  # noqa: SIM118
        assert len({file.get_tensor(name + ".values").shape[-1] for name in coded}) >= 3
        assert 0 < sum(key.endswith(".masks") for key in file.keys()) < len(coded)  # noqa: SIM118
    for name in coded:
        weight = tensors(tmp_path / "plain")[name]
        found = documented_reader()(sample / "packed.safetensors", name)
        assert torch.allclose(found[: weight.shape[0], : weight.shape[1]], weight, atol=1e-5)


def test_the_stored_sample_of_version_2_with_two_tiers(tmp_path):
    sample = ROOT / "tests/fixtures/packed-v2-tiers"
    result("unpack", sample, "-o", tmp_path / "plain")
    with safe_open(sample / "packed.safetensors", "pt") as file:
        name = next(key for key in file.keys() if key.endswith(".leading")).removesuffix(".leading")  # noqa: SIM118
    weight = tensors(tmp_path / "plain")[name]
    found = documented_reader()(sample / "packed.safetensors", name)
    assert torch.allclose(found[:, : weight.shape[1]], weight, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_killed_run_goes_on_to_the_same_bits(name, wide, tmp_path):
    command = ["compress", wide, "--samples", 64, "--window", 64, "--set", "feedback.trials=256", "--bits"]
    out, state = tmp_path / name, tmp_path / f"{name}.partial" / "state.json"
    with subprocess.Popen(["palmette", *map(str, command), "5", "-o", out], stderr=subprocess.DEVNULL) as process:
        while not (state.exists() and json.loads(state.read_text())["state"]["blocks_done"] > 0):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert not out.exists() and "its 'bits' was 5.0 and is now 6.0" in refusal(*command, 6, "-o", out)
    assert "resuming an earlier run after" in run(*command, 5, "-o", out).stderr
    result(*command, 5, "-o", whole := tmp_path / "whole" / name)
    weights = "" if out.is_file() else "packed.safetensors"
    assert (out / weights).read_bytes() == (whole / weights).read_bytes() and not state.parent.exists()


def test_summary_and_report(trained, data, tmp_path):
    source = shutil.copytree(trained, tmp_path / "<img src=x>")
    done = run("compress", source, "-o", tmp_path / "out", "--type", "P3", "--quiet", *data)
    record = json.loads((tmp_path / "out" / "palmette.json").read_text())
    assert done.stderr == "" and done.stdout.startswith(record["verdict"])
    assert all(word in done.stdout for word in ("held out", "prose", "code", "plain rounding", "mlp.down_proj"))
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&#60;img src=x&#62;" in page
    assert not any(outside in page for outside in ("<img", "<script", "<link", "http"))


def test_a_gguf_file_replaces_only_its_like(wide, data, tmp_path):
    words = ["compress", wide, "--type", "Q8_0", "--method", "nearest", *data, "-o", out := tmp_path / "m.gguf"]
    out.write_text("mine")
    assert "no GGUF file of Palmette's" in refusal(*words, "--force") and out.read_text() == "mine"
    out.unlink()
    result(*words)
    assert "--force" in refusal(*words)
    shutil.copyfile(out, copied := tmp_path / "copy.gguf")  # It has no extended attributes.
    result(*words[:-1], copied, "--force")
    assert result(*words, "--force")["report"] == f"{out}.html"
    assert {path.name for path in tmp_path.iterdir()} == {"m.gguf", "m.gguf.html", "copy.gguf", "copy.gguf.html"}


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("out", [], "exactly one of --size, --bits, --max-kl and --type"),
        ("out", ["--bits", 4, "--type", "P4"], "exactly one of"),
        ("out", ["--size", "big"], "as in 90MB"),
        ("out", ["--size", "1kB"], "the least that this model takes in this format is --size"),
        ("out", ["--bits", 0], "must be a positive number"),
        ("out", ["--max-kl", -1], "must be above 0"),
        ("out", ["--type", "Q4_0"], "Name the output FILE.gguf"),
        ("out.gguf", ["--type", "P4"], "belongs to the format packed"),
        ("out", ["--bits", 4, "--format", "gguf"], "writes a file that ends in .gguf"),
        ("out", ["--type", "P4", "--sparsity", 0.5], "a --type that holds exact zeros: M2 to M6"),
        ("out", ["--type", "P4", "--method", "nearest", "--recover"], "--recover needs a method"),
        ("out", ["--type", "INT4"], "needs a multiple of 32 inputs"),
        ("out", ["--type", "P8", "--pattern", "2:4"], "this type needs a multiple of 32"),
        ("out", ["--type", "P4", "--samples", 1, "--window", 3], "too few tokens"),
    ],
)
def test_refusals_leave_nothing(name, flags, message, trained, tmp_path):
    assert message in refusal("compress", trained, "-o", tmp_path / name, *flags) and not list(tmp_path.iterdir())


def test_the_least_size_that_a_refusal_names_is_enough(trained, data, tmp_path):
    words = ["compress", trained, "-o", tmp_path / "out", *data, "--size"]
    least = refusal(*words, 1).split("--size ")[1].split(",")[0]
    assert result(*words, least)["bytes"] > 1e6 * float(least.removesuffix("MB")) - 1000
