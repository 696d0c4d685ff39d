"""Today's families in every verb, against transformers."""

import json

import palmette
import palmette_hooks
import pytest
import torch
import transformers
from chats import PLAIN_STEP, assert_stepped_by, data_file, supervised_loss, train
from ranks import train_together
from safetensors.torch import save_file
from support import edit_json, load, perplexity, prose, random_model, refusal, result, save, tensors, windows_of
from training import config_file, distance, from_model, parallel
from transformers import AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

WINDOW = {"sliding_window": 5}
GEMMA = WINDOW | {"head_dim": 12, "query_pre_attn_scalar": 7}
LONGROPE = {"rope_type": "longrope", "rope_theta": 50.0, "short_factor": [1, 2.5], "long_factor": [3, 9]}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.5}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
CASES = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": WINDOW
    | {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    | {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}},
    "smollm3": WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "olmo2": {},
    "granite": GRANITE | {"attention_bias": True},
    "gpt_neox": {"rotary_pct": 0.5},
    "mixtral": WINDOW | EXPERTS,
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "olmoe": {"num_experts": 40, "num_experts_per_tok": 3, "intermediate_size": 8, "clip_qkv": 0.8},
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
)


def eager(model):
    """Transformers' fused attention leaves out Gemma's cap."""
    model.set_attn_implementation("eager")
    return model


def saved(family, folder, **changes):
    save(random_model(family, pad_token_id=None, **CASES[family] | changes), folder)
    edit_json(folder / "tokenizer_config.json", eos_token="<s>", chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module", params=CASES)
def folder(request, tmp_path_factory):
    return saved(request.param, tmp_path_factory.mktemp(request.param) / "model")


@torch.no_grad()
def assert_decodes_as(model, folder):
    ids = torch.randint(320, (2, 30), generator=torch.Generator().manual_seed(0))
    expected = eager(model)(ids).logits
    for rows, chunk, resident_bytes in ((1, 1, 1 << 30), (2, 1, 1 << 30), (2, 10, 0)):  # One token has its own pass.
        found = palmette_hooks.decode_logits(str(folder), ids[:rows], chunk, resident_bytes, "cpu")
        torch.testing.assert_close(found, expected[:rows, chunk - 1 :: chunk], atol=2e-4, rtol=1e-4)


def test_logits(folder):
    assert_decodes_as(load(folder), folder)


@pytest.mark.parametrize(
    ("family", "absent", "older"),
    [
        ("gpt_neox", [], {"rotary_pct": 0.75, "rotary_emb_base": 30, "use_parallel_residual": False}),
        ("gemma2", ["layer_types", "tie_word_embeddings", "final_logit_softcapping"], {}),
        (
            "gemma3_text",
            ["layer_types"],
            {
                "sliding_window_pattern": 2,
                "rope_local_base_freq": 20,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
        ("smollm3", ["layer_types", "no_rope_layers"], {}),
        ("mixtral", ["rms_norm_eps"], {}),
    ],
)
def test_older_configs_and_their_defaults(family, absent, older, tmp_path):
    path = saved(family, tmp_path) / "config.json"
    kept = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in [*absent, "rope_parameters"]
    }
    path.write_text(json.dumps(kept | older))
    assert_decodes_as(load(tmp_path), tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stacked_as_in_memory(family, tmp_path):
    model = load(saved(family, tmp_path))
    (path := tmp_path / "model.safetensors").unlink()  # The model still maps it.
    save_file({name: value.clone() for name, value in model.state_dict().items()}, path)
    assert_decodes_as(model, tmp_path)


def stepped(folder, tmp_path, *settings):
    """Takes one plain step, and returns what transformers needs to find its gradient."""
    turns = [[("user", prose(1, i).strip()), ("assistant", "A wall."[: 3 + i])] for i in range(3)]
    records = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    start = {"task.kind": "chat", "model.from": folder, "train.batch": 3}
    train(tmp_path / "run", start, data_file(tmp_path, records), PLAIN_STEP, *settings)
    return eager(load(folder)), AutoTokenizer.from_pretrained(folder), records


def test_gradients(folder, tmp_path):
    model, tokenizer, records = stepped(folder, tmp_path, {"train.recompute": True})
    supervised_loss(model, tokenizer, records, tmp_path).backward()
    assert_stepped_by(tmp_path / "run", model)


def test_the_balancing_loss_has_the_gradient_of_transformers(tmp_path):
    folder = saved(
        "mixtral", tmp_path / "model", num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=0.3
    )
    (text := tmp_path / "text.txt").write_text("The pear follows a wall.")
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids])
    data = {"task.text": text, "task.validation": text, "task.allow_overlap": True, "task.window": ids.numel() - 1}
    train(tmp_path / "run", {"task.kind": "lm", "model.from": folder, "train.batch": 1}, data, PLAIN_STEP)
    output = (model := load(folder))(ids[:, :-1])
    (torch.nn.functional.cross_entropy(output.logits[0], ids[0, 1:]) + 0.3 * output.aux_loss).backward()
    assert_stepped_by(tmp_path / "run", model)


def test_the_balancing_loss_keeps_its_weight_when_only_answers_are_learnt(tmp_path):
    """The first block sees all the tokens of the pass, and the last only those before a target."""
    folder = saved("mixtral", tmp_path / "model", output_router_logits=True, router_aux_loss_coef=0.3)
    messages = [{"role": "user", "content": prose(3).strip()}, {"role": "assistant", "content": "A wall."}]
    start = {"task.kind": "chat", "model.from": folder, "train.batch": 1}
    train(tmp_path / "run", start, data_file(tmp_path, [{"messages": messages}]), PLAIN_STEP)
    ids, trained = (
        torch.tensor(x) for x in palmette_hooks.encode_record(str(folder), json.dumps({"messages": messages}))
    )
    output, scored = (model := load(folder))(ids[None, :-1]), trained[1:]
    balance = [load_balancing_loss_func((x,), 5, 2) for x in (output.router_logits[0], output.router_logits[1][scored])]
    (torch.nn.functional.cross_entropy(output.logits[0, scored], ids[1:][scored]) + 0.15 * sum(balance)).backward()
    assert_stepped_by(tmp_path / "run", model)


def test_stages_and_slices_follow_one_rank(folder, gloo, text, tmp_path):
    common = from_model(folder) | {
        "train__steps": 2,
        "optimizer__name": "sgd",
        "optimizer__lr": 0.3,
        "task__window": 16,
    }
    for ranks, changes in ((1, {}), (4, parallel(stages=2, tensor=2))):
        gloo(ranks, train_together, config_file(tmp_path, text, **common | changes), tmp_path / str(ranks))
    assert distance(tmp_path / "4", tmp_path / "1") < 1e-3 * distance(tmp_path / "1", folder)


def test_prune_pack_and_score(folder, text, tmp_path):
    pruned, packed, data = tmp_path / "pruned", tmp_path / "packed", {"calibration": text, "samples": 8, "window": 32}
    palmette.prune_model(folder, pruned, sparsity=0.5, **data)
    for name, value in tensors(pruned).items():
        is_matrix = ".layers." in name and value.dim() > 1 and not name.endswith(("gate.weight", "router.layer.weight"))
        assert (value == 0).float().mean() == pytest.approx(0.5 * is_matrix, abs=0.01), name
    result("pack", pruned, "-o", packed)
    model = eager(load(pruned))
    assert_decodes_as(model, packed)
    windows = windows_of(folder, text.read_text(encoding="utf-8"), 32)[:4]
    expected = pytest.approx(perplexity(model, windows), rel=1e-4)
    assert result("eval", packed, "--text", text, "--window", 32, "--windows", 4)["perplexity"] == expected
    assert perplexity(eager(palmette.load_packed(packed)), windows) == expected
    result("unpack", packed, "-o", tmp_path / "again")
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (pruned / "model.safetensors").read_bytes()


@pytest.mark.parametrize("family", ["phi3", "gpt_neox"])
def test_channels_are_removed_from_joined_and_parallel_layers(family, text, tmp_path):
    folder, data = (
        saved(family, tmp_path / "model"),
        {"calibration": text, "samples": 8, "window": 32, "recover": False},
    )
    palmette.prune_model(folder, tmp_path / "narrow", pattern="channels", sparsity=0.5, method="wanda", **data)
    narrow = load(tmp_path / "narrow")
    assert narrow.config.intermediate_size < 48
    before, after = (model.base_model.layers[0].mlp for model in (load(folder), narrow))
    x, first = torch.randn(5, 32), min(name for name, _ in before.named_parameters() if "weight" in name)
    kept = torch.isin(before.get_parameter(first)[0], after.get_parameter(first)[0])
    before.get_parameter(first).data *= kept
    torch.testing.assert_close(after(x), before(x))


def test_a_plan_counts_every_weight(folder):
    found = result("plan", folder, "--ranks", 1)
    assert found["parameters"] == load(folder).num_parameters()


def test_what_cannot_be_done_is_refused_by_name(tmp_path, text):
    folder = saved("granitemoe", tmp_path / "model")
    assert "without experts" in refusal("prune", folder, "-o", tmp_path / "out", "--pattern", "channels")
    edit_json(folder / "config.json", num_local_experts=7)
    assert "no stack of 14 matrices" in refusal("generate", folder, "--prompt", "a")


def test_the_text_model_of_a_gemma_that_sees_is_kept_as_the_refusal_says(tmp_path):
    text = load(saved("gemma3_text", tmp_path / "text"))
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    assert "model.model.language_model.save_pretrained" in refusal(
        "generate", save(whole, tmp_path / "whole"), "--prompt", "a"
    )
    transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "whole").model.language_model.save_pretrained(
        tmp_path / "kept"
    )
    assert_decodes_as(text, tmp_path / "kept")


@pytest.mark.parametrize("family", ["bloom", "gpt2", "qwen2_moe"])
def test_any_model_is_saved_small_and_loaded_again(family, tmp_path):
    sizes = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    model, ids = random_model(family, hidden_size=128, **sizes), torch.randint(320, (8, 16))
    palmette.prune(model, [ids, ids.flip(1)], sparsity=0.7, method="wanda", recover=False)
    palmette.save_packed(model, path := tmp_path / "small.safetensors")
    assert path.stat().st_size < 0.5 * 4 * model.num_parameters() and [*tmp_path.iterdir()] == [path]
    loaded = palmette.load_packed(path, random_model(family, hidden_size=128, **sizes))
    assert all(value.equal(loaded.state_dict()[name]) for name, value in model.state_dict().items())
    assert any(isinstance(module, palmette.PackedLinear) for module in loaded.modules())
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, atol=2e-3, rtol=1e-3)
    palmette.save_packed(loaded, path, weights="int8")
    assert path.stat().st_size < 0.3 * 4 * model.num_parameters()
    with pytest.raises(RuntimeError, match="size mismatch"):
        palmette.load_packed(path, random_model(family, hidden_size=64, **sizes))
