"""A folder is the model that transformers loads from it, or is refused; and so is a size that memory cannot hold."""

import shutil

import palmette
import peft
import pytest
import torch
from safetensors.torch import save_file
from support import edit_json, load, perplexity, random_model, refusal, save, tensors, windows_of


def assert_refused(model, text, message):
    out = model.parent / "out"
    for call in (
        lambda: palmette.evaluate(model, text),
        lambda: palmette.generate(model, "The"),
        lambda: palmette.prune_model(model, out, calibration=text, samples=4),
        lambda: palmette.pack_model(model, out),
        lambda: palmette.train(
            None, out, settings={"model.from": str(model), "task.text": str(text), "train.steps": 1}
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def assert_scored_as_in_transformers(model, text):
    expected = perplexity(load(model), windows_of(model, text.read_text(encoding="utf-8"), 32)[:4])
    assert palmette.evaluate(model, text, window=32, windows=4)["perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "'is_causal' is false"),
        ({"transformers_weights": "other.safetensors"}, "'transformers_weights'.*other.safetensors"),
        ({"configuration_files": ["config.4.0.0.json"]}, "'configuration_files'"),
        ({"num_hidden_layers": 2}, r"'model\.layers\.2\..* and 8 more, which its config.json does not call for"),
        ({"model_type": "falcon"}, r"'falcon' is not supported.*palmette\.prune"),
    ],
)
def test_a_config_that_makes_another_model(changes, message, model, text):
    edit_json(model / "config.json", **changes)
    assert_refused(model, text, message)


def test_keys_and_constants_that_change_nothing(model, text):
    edit_json(model / "config.json", is_causal=True, transformers_weights="model.safetensors")
    constants = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(tensors(model) | constants, model / "model.safetensors", {"format": "pt"})
    assert_scored_as_in_transformers(model, text)


def test_gpt2_s_sizes_under_the_keys_of_other_families(tmp_path, text):
    model = save(random_model("gpt2"), tmp_path)
    edit_json(model / "config.json", num_attention_heads=2)
    assert_scored_as_in_transformers(model, text)


def test_a_tensor_that_the_config_does_not_call_for(model, text):
    bias = {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}
    save_file(tensors(model) | bias, model / "model.safetensors", {"format": "pt"})
    assert_refused(model, text, r"q_proj\.bias', which its config\.json does not call for")


def test_an_adapter_alone_or_beside_the_weights(model, tmp_path, text):
    adapter = tmp_path / "adapter"
    peft.get_peft_model(load(model), peft.LoraConfig(init_lora_weights=False)).save_pretrained(adapter)
    shutil.copytree(adapter, model, dirs_exist_ok=True)
    assert_refused(model, text, "PEFT adapter.*merge_and_unload")
    assert "PEFT adapter" in refusal("eval", adapter, "--text", text)


def test_sizes_beyond_the_memory_are_refused_by_flag(tmp_path, text):
    wide = {"intermediate_size": 1 << 18, "hidden_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = wide | {"head_dim": 512, "num_hidden_layers": 1, "max_position_embeddings": 2**31 - 1}
    model, out = save(random_model("llama", **config), tmp_path / "in"), ["-o", tmp_path / "out"]
    (long := tmp_path / "long.txt").write_text("7 " * 1_100_000)
    for words, flag in (
        (["eval", model, "--text", long, "--window", 2_000_000], "--window 2000000"),
        (["prune", model, *out, "--window", 2_000_000], "--window 2000000"),
        (["generate", model, "--prompt", "The", "--tokens", 2_000_000_000], "--tokens 2000000000"),
    ):
        assert f"{flag} " in (said := refusal(*words)) and "GB of memory" in said
    edit_json((small := save(random_model("llama"), tmp_path / "small")) / "config.json", max_position_embeddings=10**6)
    said = refusal("prune", small, *out, "--samples", 1_000_000, "--window", 200_000)
    assert "--samples 1000000" in said and "3200 GB of memory" in said
