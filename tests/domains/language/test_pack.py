"""`palmette pack`, `unpack` and `prune --pack`."""

import json
import shutil

import palmette
import palmette_hooks
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT, files, load, perplexity, random_model, refusal, result, run, save, tensors, windows_of

UP = "model.layers.0.mlp.up_proj.weight"


def sparse_model(folder, family="llama", dtype=torch.float32, **options):
    """Masking by a product leaves -0.0 where a weight was negative."""
    model = random_model(family, hidden_size=96, **({"word_embed_proj_dim": 96} if family == "opt" else {}))
    with torch.no_grad():
        for name, value in model.named_parameters():
            if value.dim() == 2 and (".0." in name or ".1." in name):
                kept = torch.rand_like(value) > 0.6
                value.copy_(value * kept if ".0." in name else value.masked_fill(~kept, 0))
    return save(model.to(dtype), folder, **options)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    palmette.pack_model(sparse_model(folder / "in"), folder / "out", weights="int8")
    return folder / "out"


@pytest.mark.parametrize(
    ("family", "dtype", "shard"),
    [("gpt2", torch.float32, "9GB"), ("opt", torch.float16, "90KB"), ("qwen3", torch.bfloat16, "90KB")],
)
def test_a_packed_model_scores_the_same_and_unpacks_bit_for_bit(family, dtype, shard, tmp_path, text):
    source = sparse_model(tmp_path / "in", family, dtype, max_shard_size=shard)
    (source / "templates").mkdir()
    for name in ("README.md", "training_args.bin", "templates/a.jinja", "pytorch_model.bin"):
        (source / name).write_text(name)
    record = result("pack", source, "-o", tmp_path / "packed")
    assert record["left_out"] == ["pytorch_model.bin", "templates", "training_args.bin"]
    for name in ("pytorch_model.bin", "templates/a.jinja", "training_args.bin"):
        (source / name).unlink()
    assert record["exact"] and record["bytes"] == (tmp_path / "packed" / "packed.safetensors").stat().st_size
    assert record["bytes"] < sum(path.stat().st_size for path in source.glob("*.safetensors"))
    assert palmette.evaluate(tmp_path / "packed", text)["perplexity"] == palmette.evaluate(source, text)["perplexity"]
    assert result("unpack", tmp_path / "packed", "-o", tmp_path / "back")["bytes"] == record["input_bytes"]
    assert files(tmp_path / "back") == files(source)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("weights", "error"), [("float32", 0), ("float16", 2**-11), ("bfloat16", 2**-8), ("int8", 0.54 / 127)]
)
def test_each_type_runs_as_its_unpacked_weights_do_in_transformers(family, weights, error, tmp_path):
    source = sparse_model(tmp_path / "in", family)
    assert palmette.pack_model(source, tmp_path / "packed", weights=weights)["exact"] == (weights == "float32")
    palmette.unpack_model(tmp_path / "packed", tmp_path / "back")
    before = tensors(source)
    for name, value in tensors(tmp_path / "back").items():
        assert (value - before[name]).abs().max() <= error * before[name].abs().max()
        assert not value[before[name] == 0].any()
    ids = torch.randint(320, (6, 64))
    with torch.no_grad():
        expected = load(tmp_path / "back")(ids).logits
    for chunk in (1, 16, 64):  # One for each kernel.
        actual = palmette_hooks.decode_logits(str(tmp_path / "packed"), ids, chunk, 1 << 30, "cpu")
        torch.testing.assert_close(actual, expected[:, chunk - 1 :: chunk], atol=1e-3, rtol=1e-3)


def test_the_reader_in_the_docs_agrees_with_unpack(packed, tmp_path):
    names = {}
    exec((ROOT / "docs/guides/packing.md").read_text().split("```python\n")[1].split("```")[0], names)
    palmette.unpack_model(packed, tmp_path / "back")
    for name in (UP, "lm_head.weight"):
        expected = tensors(tmp_path / "back")[name]
        assert names["read_matrix"](packed / "packed.safetensors", name)[: len(expected)].equal(expected)


def test_old_causal_masks_go_only_when_the_type_changes(tmp_path):
    source = sparse_model(tmp_path / "in", "gpt2")
    extra = {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64).tril(), "steps": torch.tensor([True, False, True])}
    save_file(tensors(source) | extra, source / "model.safetensors", {"format": "pt"})
    for weights, kept in ((None, set(extra)), ("int8", {"steps"})):
        palmette.pack_model(source, tmp_path / "packed", weights=weights, force=True)
        palmette.unpack_model(tmp_path / "packed", tmp_path / "back", force=True)
        assert tensors(tmp_path / "back").keys() & extra.keys() == kept
        load(tmp_path / "back")


def test_prune_packs_and_reports_size_and_speed(trained, tmp_path, unseen, data):
    out = tmp_path / "out"
    done = run("prune", trained, "-o", out, "--method", "wanda", "--pack", "--weights", "int8", "--eval", unseen, *data)
    assert "tokens a second" in done.stdout and " kB" in done.stdout, done.stderr
    record = json.loads((out / "palmette.json").read_text())
    assert record["bytes"] == (out / "packed.safetensors").stat().st_size < record["dense_bytes"]
    assert record["dense_bytes"] == (trained / "model.safetensors").stat().st_size
    assert min(record["tokens_per_second"], record["dense_tokens_per_second"]) > 0
    assert "Size and speed" in (out / "report.html").read_text()
    assert [path.name for path in out.glob("*.safetensors")] == ["packed.safetensors"]
    palmette.unpack_model(out, tmp_path / "back")
    windows = windows_of(trained, unseen.read_text(encoding="utf-8"), 32)
    assert record["perplexity"] == pytest.approx(perplexity(load(tmp_path / "back"), windows), rel=1e-4)


def test_a_2_of_4_model_takes_half_its_values_and_runs_as_in_transformers(tmp_path, data):
    source = save(random_model("llama", hidden_size=128, intermediate_size=192), tmp_path / "in")
    result("prune", source, "-o", tmp_path / "pruned", "--method", "wanda", "--pattern", "2:4", *data)
    layers = palmette.pack_model(tmp_path / "pruned", tmp_path / "packed")["layers"]
    pruned = [layer for layer in layers if ".layers." in layer["name"]]
    assert len(pruned) == 14
    for layer in pruned:
        assert 2 * layer["stored"] == layer["weights"]
        assert layer["bytes"] <= 0.52 * layer["original_bytes"] + layer["weights"] / 8
    ids = torch.randint(320, (2, 10))
    with torch.no_grad():
        expected = load(tmp_path / "pruned")(ids).logits
    actual = palmette_hooks.decode_logits(str(tmp_path / "packed"), ids, 1, 1 << 30, "cpu")
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    palmette.unpack_model(tmp_path / "packed", tmp_path / "back")
    assert files(tmp_path / "back") == files(tmp_path / "pruned")


def in_manifest(change):
    def damage(_, metadata):
        manifest = json.loads(metadata["manifest"])
        change(manifest)
        metadata["manifest"] = json.dumps(manifest)

    return damage


DAMAGE = {
    "but its offsets": lambda t, _: t[UP + ".masks"][0, 0].bitwise_xor_(torch.eye(8, dtype=torch.uint8)[0]),
    "put panel 0": lambda t, _: t[UP + ".offsets"].sub_(10**12),
    "its values should": lambda t, _: t.update({UP + ".values": t[UP + ".values"][:-64].clone()}),
    "no masks": lambda t, _: t.pop(UP + ".masks"),
    "non-finite": lambda t, _: t[UP + ".scales"].fill_(torch.nan),
    "is missing": lambda t, _: t.pop("model.norm.weight"),
    "Upgrade Palmette": lambda _, metadata: metadata.update(format_version="3"),
    "not a packed model": lambda _, metadata: metadata.clear(),
    "its scales should": in_manifest(lambda manifest: manifest["matrices"][UP].update(group=1)),
    "cannot be restored": in_manifest(lambda manifest: manifest["files"][0].update(name="../x.safetensors")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_when_opened(message, packed, tmp_path):
    path = shutil.copytree(packed, tmp_path / "bad") / "packed.safetensors"
    with safe_open(packed / path.name, "pt") as file:
        metadata = file.metadata()
    parts = {name: value.clone() for name, value in load_file(packed / path.name).items()}
    DAMAGE[message](parts, metadata)
    save_file(parts, path, metadata or None)
    assert message in refusal("generate", path.parent, "--prompt", "The")
    assert message in refusal("unpack", path.parent, "-o", tmp_path / "back")
    assert not list(tmp_path.glob("back*"))


def test_requests_that_make_no_sense_are_refused(packed, model, tmp_path, data):
    out = ["-o", tmp_path / "out"]
    assert "Did you mean 'int8'" in refusal("pack", model, *out, "--weights", "int4")
    assert "already packed" in refusal("pack", packed, *out)
    assert "not a packed model" in refusal("unpack", model, *out)
    assert "Unpack it" in refusal("prune", packed, *out, *data)
    assert "without --pack" in refusal("prune", model, *out, "--weights", "int8")
    assert "is or holds the input" in refusal("pack", model, "-o", model, "--force")
    save_file({name: 1e6 * value for name, value in tensors(model).items()}, model / "model.safetensors")
    assert "does not fit in float16" in refusal("pack", model, *out, "--weights", "float16")
    assert not list(tmp_path.glob("out*"))
    assert "holds the input" in refusal(
        "pack", shutil.copytree(model, tmp_path / "out.partial" / "output"), *out, "--force"
    )


def test_the_largest_float16_weight_comes_back_finite(model, tmp_path):
    halves = {name: value.half() for name, value in tensors(model).items()}
    halves[UP][0, 0] = 65504
    save_file(halves, model / "model.safetensors")
    palmette.pack_model(model, tmp_path / "packed", weights="bfloat16")
    palmette.unpack_model(tmp_path / "packed", tmp_path / "back")
    assert tensors(tmp_path / "back")[UP][0, 0] == 65504
