"""Each mistake gets a message that names it, and leaves nothing behind."""

import gzip
import resource

import pytest
import torch
from safetensors.torch import save_file
from support import edit_json, random_model, refusal, result, save, tensors

DOWN = "model.layers.2.mlp.down_proj.weight"


def assert_refused(model, words, *options, **run_options):
    before = set(model.parent.iterdir())
    assert words in refusal("prune", model, "-o", model.parent / "out", *options, **run_options)
    assert set(model.parent.iterdir()) == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--sparsity 1", "outside [0, 1)"),
        ("--sparsity -0.1", "outside [0, 1)"),
        ("--sparsity nan", "outside [0, 1)"),
        ("--sparsity most", "--sparsity"),
        ("--pattern 2:4 --sparsity 0.6", "fixes the sparsity at 0.5"),
        ("--pattern 4:2", "1 <= N <= M"),
        ("--pattern 2:3", "q_proj has 32 inputs, which 3 does not divide"),
        ("--pattern 2:4 --allocation owl", "cannot vary"),
        ("--window 65", "beyond the model's context of 64"),
        ("--window 1", "at least 2"),
        ("--samples 0", "--samples is 0"),
        ("--method wandda", "Did you mean 'wanda'"),
        ("--sparsety 0.5", "Did you mean '--sparsity'"),
        ("--skip up_prog", "matches no layer"),
        ("--skip layers", "leave no layer"),
        ("--set recover.epochs=3 --no-recover", "would have no effect"),
        ("--set alps.rho", "has no value"),
        ("--eval-windows 3", "would have no effect"),
        ("--calibration nowhere.txt", "cannot read nowhere.txt"),
        ("--eval nowhere.txt", "cannot read nowhere.txt"),
        ("--device cuda:63", "not available"),
        ("--threads 0", "--threads"),
        ("--text-field body", "would have no effect"),
        ("--set recover.spread=false", "no attention layer with biases"),
    ],
)
def test_options(options, words, model):
    assert_refused(model, words, *options.split())


def test_texts(model, text, tmp_path):
    assert_refused(model, "its value is empty", "--calibration", "")
    assert_refused(model, "too little text", "--calibration", text, "--samples", 5000)
    for contents, words in [
        (b"", "holds no text"),
        (b"The pear.", "too little text"),
        (gzip.compress(text.read_bytes())[:-40], "truncated"),
    ]:
        (tmp_path / "bad.txt").write_bytes(contents)
        assert_refused(model, words, "--calibration", tmp_path / "bad.txt")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda raw: raw[:-100], "is truncated"),
        (lambda raw: raw[:50], "is truncated"),
        (lambda raw: b"", "is truncated"),
        (lambda raw: b"\xff" * 8 + raw[8:], "not a safetensors file"),
        (lambda raw: raw.replace(b"[32,48]", b"[32,49]", 1), "but the header gives it"),
        (lambda raw: raw.replace(b"[32,48]", b"[48,32]", 1), "config.json calls for [32, 48]"),
        (lambda raw: raw.replace(b'"F32"', b'"I32"', 1), "is I32"),
        (lambda raw: raw.replace(b"up_proj", b"up_prop", 1), "lacks the tensor"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_weights(damage, words, model):
    path = model / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(model, words)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_non_finite_weights(value, dtype, model):
    weights = {name: tensor.to(dtype, copy=True) for name, tensor in tensors(model).items()}
    weights[DOWN][17, 3] = value
    save_file(weights, model / "model.safetensors")
    assert_refused(model, f"'{DOWN}' holds non-finite values")


def test_missing_or_misplaced_shard(tmp_path):
    model = save(random_model("llama"), tmp_path / "model", max_shard_size="40KB")
    shard = sorted(model.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(model, f"missing the shard {shard.name}")
    edit_json(model / "model.safetensors.index.json", weight_map={DOWN: "../model.safetensors"})
    assert_refused(model, "in the same folder")


def test_missing_files(model):
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    assert_refused(model, "only pickled weights")
    for name in ("tokenizer.json", "config.json"):
        (model / name).unlink()
        assert_refused(model, f"has no {name}")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "falcon"}, "'falcon' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_size": "32"}, "'hidden_size' is \"32\", not a whole number"),
        ({"num_attention_heads": 0}, "'num_attention_heads' is 0"),
    ],
)
def test_configs(changes, words, model):
    edit_json(model / "config.json", **changes)
    assert_refused(model, words)


def test_output_is_never_the_input_and_is_replaced_only_by_force(model, tmp_path, data):
    (tmp_path / "link").symlink_to(model)
    for output in (model, f"{model}/", tmp_path / "link", tmp_path):
        assert "is or holds the input" in refusal("prune", model, "-o", output, "--force")
    out = tmp_path / "out"
    out.mkdir()
    (out / "precious").write_text("kept")
    assert_refused(model, "such as precious", "--force")
    assert "working or home folder" in refusal("prune", model, "-o", ".", "--force", cwd=out)
    assert (out / "precious").read_text() == "kept"
    (out / "precious").unlink()
    result("prune", model, "-o", out, *data)
    before = (out / "model.safetensors").read_bytes()
    assert_refused(model, "beyond the model's context", "--force", "--window", 999)
    assert (out / "model.safetensors").read_bytes() == before


def test_a_foreign_folder_under_the_work_folders_name_is_left_alone(model, tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial" / "precious").touch()
    assert_refused(model, "is in the way", "--force")
    assert (tmp_path / "out.partial" / "precious").exists()


def test_a_disk_that_is_too_small_is_known_beforehand(tmp_path):
    model = save(random_model("llama", max_position_embeddings=10**4, hidden_size=4096, head_dim=4), tmp_path / "model")
    assert_refused(model, "not enough disk space", "--samples", 2 * 10**4, "--window", 10**4)


def test_a_write_that_fails_leaves_no_output(model, data):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert_refused(model, "cannot write", *data, status=1, preexec_fn=limit)


def test_only_a_near_name_is_suggested():
    assert "Did you mean 'train'" in refusal("trian")
    assert "Did you mean" not in refusal("chat")
