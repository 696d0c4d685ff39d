"""What `compress` writes for other programs, in those of tests/runtimes.yml."""

import json
import shutil
import struct
from pathlib import Path

import palmette
import pytest
import torch
from safetensors.torch import load_file
from support import hub_model, load, programs_of, random_model, refusal, save, shared, tensors, windows_of
from test_runtimes import call
from tokenizers import Tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The compressed model is badly damaged")]

GGML = ["Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0"]
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "mistral": ("mistral", {"intermediate_size": 80}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.7, "attention_multiplier": 0.1},
    ),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(scope="module")
def programs():
    return programs_of("PALMETTE_RUNTIMES")


def compressed(model, output, text, **options):
    return palmette.compress_model(model, output, calibration=text, samples=4, held_out=1, window=32, **options)


@pytest.mark.parametrize("name", GGML)
def test_the_gguf_package_decodes_each_type_to_the_rounded_weights(name, programs, text, tmp_path):
    folder = save(random_model("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=1), tmp_path / "m")
    found = compressed(folder, file := tmp_path / "m.gguf", text, type=name, method="nearest")
    types = json.loads(call(programs / "python", "-I", Path(__file__).with_name("read_gguf.py"), file, tmp_path / "t"))
    assert found["bytes"] == file.stat().st_size and types["blk.0.ffn_down.weight"] == name
    weight = tensors(folder)["model.layers.0.mlp.down_proj.weight"]
    expected = palmette.round_layer(weight, torch.eye(512), name, method="nearest")
    assert torch.allclose(load_file(tmp_path / "t")["blk.0.ffn_down.weight"], expected, atol=1e-6)


def predictions_of(programs, file, text, folder):
    """The windows of 32 tokens that llama.cpp reads, and its log-probabilities for their second halves."""
    flags = ["-c", 32, "-b", 32, "--chunks", 4, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
    call(programs / "llama-perplexity", "-m", file, "-f", text, *flags, "--kl-divergence-base", folder / "logits")
    data = bytearray((folder / "logits").read_bytes())
    length, vocabulary, count = struct.unpack_from("3i", data, 8)
    ids = torch.frombuffer(data, dtype=torch.int32, offset=20, count=count * length).view(count, length).long()
    rows = torch.frombuffer(data, dtype=torch.uint16, offset=20 + 4 * ids.numel()).view(count, length // 2 - 1, -1)
    scale, least = rows[..., :4].contiguous().view(torch.float32).split(1, 2)
    return ids, rows[..., 4 : 4 + vocabulary].float() * scale + least


@pytest.mark.parametrize("case", FAMILIES)
def test_llama_cpp_predicts_as_transformers_does(case, programs, text, tmp_path):
    family, changes = FAMILIES[case]
    shape = {"hidden_size": 64} | ({} if family == "gpt2" else {"intermediate_size": 96})
    folder = save(random_model(family, **shape | changes), tmp_path / "m")
    compressed(folder, tmp_path / "m.gguf", text, type="Q8_0")
    ids, found = predictions_of(programs, tmp_path / "m.gguf", text, tmp_path)
    assert ids.equal(windows_of(folder, text.read_text(encoding="utf-8"), 32)[:4])
    with torch.no_grad():
        expected = load(folder)(ids).logits[:, 16:-1].log_softmax(2)
    assert (expected.exp() * (expected - found)).sum(2).mean() < 5e-3


@pytest.mark.parametrize("name", ["gpt2", "tinyllama", "smollm"])
def test_llama_cpp_has_the_tokenizer_and_the_template(name, programs, text, tmp_path):
    instruct = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = Path(hub_model(instruct, ["tokenizer*.json"])) if name == "smollm" else shared(f"data/tokenizers/{name}")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.no_truncation()
    shape = {"vocab_size": tokenizer.get_vocab_size() + 3, "num_hidden_layers": 1, "intermediate_size": 32}
    random_model("llama", **shape).save_pretrained(folder := tmp_path / "m")
    for own in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / own, folder / own)
    compressed(folder, file := tmp_path / "m.gguf", text, type="Q8_0", method="nearest")
    sample = (
        shared("data/text/wiki.test.raw").read_text(encoding="utf-8")[3:3000] + "def f(x):\n    return 1234 # \u6885"
    )
    (tmp_path / "sample").write_text(sample, encoding="utf-8")
    ids = call(
        programs / "llama-tokenize",
        "-m",
        file,
        "-f",
        tmp_path / "sample",
        "--ids",
        "--no-parse-special",
        "--log-disable",
    )
    assert json.loads(ids) == tokenizer.encode(sample).ids
    template = json.loads((source / "tokenizer_config.json").read_text()).get("chat_template", "")
    assert template.encode() in file.read_bytes() and (name != "smollm" or template)


def test_what_llama_cpp_would_run_differently_is_refused(tmp_path):
    for model, message in (
        (random_model("olmo2"), "this model is olmo2"),
        (random_model("llama", hidden_act="gelu"), "its usual activation"),
    ):
        assert message in refusal("compress", save(model, tmp_path / "m"), "-o", tmp_path / "m.gguf", "--bits", 20)


SCORE = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    torch.save(model(torch.load(sys.argv[2])).logits, sys.argv[2])"""


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_transformers_opens_compressed_tensors_with_the_reported_divergence(family, programs, text, unseen, tmp_path):
    if family == "opt":
        budget, model = {"type": "INT4", "pattern": "2:4"}, random_model("opt", hidden_size=128, ffn_dim=192)
    else:
        budget = {"bits": 10, "format": "compressed-tensors"}
        model = random_model(
            "llama", hidden_size=128, intermediate_size=192, tie_word_embeddings=True, attention_bias=True
        )
    folder = save(model, tmp_path / "m", max_shard_size="500kB")
    found = compressed(folder, tmp_path / "out", text, eval=unseen, eval_windows=4, **budget)
    assert {layer["type"] for layer in found["layers"]} == ({"INT4"} if "type" in budget else {"INT4", "INT8"})
    torch.save(windows := windows_of(folder, unseen.read_text(encoding="utf-8"), 32)[:4], tmp_path / "ids")
    call(programs / "python", "-I", "-c", SCORE, tmp_path / "out", tmp_path / "ids")
    p, q = model(windows).logits[:, :-1].log_softmax(2), torch.load(tmp_path / "ids")[:, :-1].log_softmax(2)
    assert (p.exp() * (p - q)).sum(2).mean().item() == pytest.approx(found["kl"], rel=1e-3)
