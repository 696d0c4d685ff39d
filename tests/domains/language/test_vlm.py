"""The task vlm against transformers: its steps are SGD at a rate of 1, so that a weight's change is its gradient."""

import copy
import json
import re
import shutil
from functools import partial
from pathlib import Path

import palmette
import peft
import pytest
import torch
import transformers
from chats import (
    PLAIN_STEP,
    answer_losses,
    assert_stepped_by,
    change,
    conversations,
    data_file,
    for_both,
    inputs_of,
    load,
    picture,
    processor_of,
    said,
    scrambled,
    supervised_loss,
    train,
)
from support import ROOT, edit_json, hub_model, random_model, refusal, result, save, shared, tensors, write_lines
from training import metrics, rewound, same_bits

SAMPLES = 6


class Subject:
    def __init__(self, folder, sees):
        self.folder, self.model, self.sees = folder, scrambled(folder, sees), sees
        self.records = conversations(folder, SAMPLES, sees)
        self.processor = processor_of(self.model)
        self.start = {"model.from": self.model, "train.batch": SAMPLES}
        self.settings = self.start | data_file(folder, self.records) | PLAIN_STEP
        self.thawed = {"model.vision_rate": 1} if sees else {}

    def with_gradients(self, folder=None):
        model = load(folder or self.model)
        loss = supervised_loss(model, self.processor, self.records, self.folder)
        loss.backward()
        return model, loss.item()

    def command(self, output, ranks, *parts, flags=(), through=result):
        settings = {"task.kind": "vlm", "train.steps": 1, "train.log_every": 1} | self.settings
        for part in parts:
            settings |= part
        config = output.with_suffix(".toml")
        config.write_text("")
        words = [word for pair in palmette._arguments.as_text(settings).items() for word in ("--set", "=".join(pair))]
        return through("train", config, "-o", output, "--ranks", ranks, *words, *flags)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("vlm"), True)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return Subject(tmp_path_factory.mktemp("llm"), False)


@pytest.fixture(params=["vlm", "llm"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("own", [{}, {"train.micro_batch": 1}, {"train.recompute": True}])
def test_packed_samples_have_the_loss_and_gradients_of_each_alone_in_transformers(either, tmp_path, own):
    done = train(tmp_path, either.settings, either.thawed, own)
    model, loss = either.with_gradients()
    assert done["loss"] == pytest.approx(loss, rel=1e-5)
    assert_stepped_by(tmp_path, model)
    assert done["validation_loss"] == pytest.approx(either.with_gradients(tmp_path)[1], rel=1e-4)


@pytest.mark.parametrize(
    ("own", "rates"),
    [
        ({}, (0, 1, 1)),
        ({"task.stage": "align", "train.recompute": True}, (0, 1, 0)),
        ({"model": {"vision_rate": 0.25, "connector_rate": 0, "language_rate": 0.5}}, (0.25, 0, 0.5)),
    ],
)
def test_each_part_is_frozen_or_has_its_own_rate(vlm, tmp_path, own, rates):
    def rate(name):
        return rates[0 if "vision_model" in name else 1 if "connector" in name else 2]

    train(tmp_path, vlm.settings, own)
    assert_stepped_by(tmp_path, vlm.with_gradients()[0], rate)


def test_bfloat16_is_near(vlm, tmp_path):
    with pytest.warns() if "avx512_bf16" not in Path("/proc/cpuinfo").read_text() else torch.no_grad():
        train(tmp_path, vlm.settings, {"train.dtype": "bfloat16"})
    assert_stepped_by(tmp_path, vlm.with_gradients()[0], lambda name: "vision_model" not in name, 0.05)


def test_lora_steps_as_peft_does_and_is_merged(either, tmp_path):
    own = {"model.lora_rank": 3, "model.lora_alpha": 6} | ({"model.connector_rate": 0} if either.sees else {})
    train(tmp_path / "one", either.settings, own)
    train(tmp_path / "two", either.settings, own, {"train.steps": 2})
    model = peft.PeftModel.from_pretrained(load(either.model), tmp_path / "one/adapter", is_trainable=True)
    supervised_loss(model, either.processor, either.records, either.folder).backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1).step()
    torch.testing.assert_close(
        model.merge_and_unload().state_dict(), load(tmp_path / "two").state_dict(), atol=2e-5, rtol=0
    )
    assert change(tmp_path / "two", tmp_path / "one").abs().max() > 1e-3
    assert all("lora_" in name for name in tensors(tmp_path / "two/checkpoints"))


def pairs_of(subject):
    return [
        {"prompt": r["messages"][:-1], "chosen": r["messages"][-1:], "rejected": [said("assistant", "No" * i)]}
        | {"images": r["images"]}
        for i, r in enumerate(subject.records)
    ]


def two_steps(subject, tmp_path, own, **options):
    """After a first step, the model differs from its reference."""
    for steps in (1, 2):
        done = train(tmp_path / str(steps), subject.settings, subject.thawed, own, {"train.steps": steps}, **options)
    return load(tmp_path / "1"), load(subject.model).requires_grad_(False), done


def test_dpo_follows_its_formula(either, tmp_path):
    pairs = pairs_of(either)
    path = write_lines(either.folder / "pairs.jsonl", pairs)
    own = {"task": {"stage": "dpo", "beta": 0.02}, "task.data": path, "task.validation": path}
    model, reference, done = two_steps(either, tmp_path, own)

    def gain(pair, key):
        record = {"messages": pair["prompt"] + pair[key], "images": pair["images"]}
        before, now = (answer_losses(m, either.processor, record, either.folder)[-1].sum() for m in (reference, model))
        return before - now

    margins = 0.02 * torch.stack([gain(pair, "chosen") - gain(pair, "rejected") for pair in pairs])
    loss = -torch.nn.functional.logsigmoid(margins).mean()
    loss.backward()
    assert_stepped_by(tmp_path / "2", model)
    assert [value for _, value in metrics(tmp_path / "2", "loss")] == pytest.approx([0.693147, loss.item()], rel=1e-4)
    assert done["metrics"]["margin"] == pytest.approx(margins.mean().item(), rel=1e-3)
    assert done["metrics"]["preferred"] > 0.5


@pytest.mark.parametrize("beta", [0, 0.3])
def test_grpo_follows_its_formula_on_the_answers_that_it_drew(either, tmp_path, beta):
    records = [{"prompt": r["messages"][:-1], "images": r["images"], "n": i} for i, r in enumerate(either.records)]
    path, calls = write_lines(either.folder / "prompts.jsonl", records), []

    def score(n, ids):
        return 0.3 if n == 0 else ids[0] % 3

    def reward(_, record):
        calls.append((record["n"], record["completion_ids"]))
        return score(*calls[-1])

    task = {"stage": "grpo", "beta": beta, "group": 5, "new_tokens": 4, "temperature": 0.5, "validation_samples": 1}
    own = {"task": task, "task.data": path, "task.validation": path, "optimizer.lr": 0.01}
    model, reference, done = two_steps(either, tmp_path, own, reward=reward)
    drawn, total = calls[-2 - 5 * SAMPLES : -2], 0  # A validation and a shown answer follow.

    def logs(network, record, ids):
        inputs = inputs_of(either.processor, record["prompt"], [either.folder / n for n in record["images"]], True)
        embedded = network.get_input_embeddings()(torch.tensor([ids]))
        prompt = network(**inputs, use_cache=True)
        rest = network(inputs_embeds=embedded, past_key_values=prompt.past_key_values).logits[0, :-1]
        return (torch.cat([prompt.logits[0, -1:], rest]) / 0.5).log_softmax(1)[range(len(ids)), ids]

    for record in records:
        group = [ids for n, ids in drawn if n == record["n"]]
        rewards = torch.tensor([score(record["n"], ids) for ids in group], dtype=torch.float64)
        for ids, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            now = logs(model, record, ids)
            drift = logs(reference, record, ids) - now
            total += (beta * (drift.exp() - drift - 1) - advantage * (now - now.detach()).exp()).mean() / len(drawn)
    total.backward()
    assert_stepped_by(tmp_path / "2", model, lambda name: 0.01, 2e-5)
    assert done["metrics"]["reward"] == pytest.approx(sum(score(*call) for call in drawn) / len(drawn))
    assert len({tuple(ids) for _, ids in drawn}) > 2 * SAMPLES


def greedy(model, processor, messages, files, tokens):
    inputs = inputs_of(processor, messages, files, prompt=True)
    return model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()


def test_rollouts_that_share_a_prompt_write_what_transformers_does(either, tmp_path):
    written = {}

    def reward(_, record):
        written.setdefault(json.dumps(record["messages"], sort_keys=True), []).append(record["completion_ids"])
        return 0

    own = {"stage": "grpo", "group": 3, "new_tokens": 6, "temperature": 1e-3}
    train(tmp_path, either.settings, {"task": own}, reward=reward)
    for record in either.records:
        files = [either.folder / name for name in record["images"]]
        wanted = greedy(load(either.model), either.processor, record["messages"][:-1], files, 6)
        assert written[json.dumps(record["messages"], sort_keys=True)] == [wanted] * 6


def test_rollouts_reuse_the_start_of_a_prompt_only_as_far_as_its_images_agree(vlm, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # Each thread would take prompts of its own.
    files = [picture(tmp_path / f"{seed}.png", (16, 16), seed) for seed in (1, 2)]
    asked = [(files[0], "pear"), (files[1], "pear"), (files[0], "wall")]
    opening, written, reused = said("system", "Be brief. " * 4), {}, []

    def reward(_, record):
        written[record["number"]] = record["completion_ids"]
        return 0

    for count in (2, 3):
        records = [
            {"messages": [opening, said("user", "Which is it? " * 3 + word, 1)], "images": [file], "number": i}
            for i, (file, word) in enumerate(asked[:count])
        ]
        own = {"task": {"stage": "grpo", "group": 2, "new_tokens": 6, "temperature": 1e-3}, "train.batch": count}
        done = train(tmp_path / str(count), vlm.settings, data_file(tmp_path, records), own, reward=reward)
        reused.append(count * done["metrics"]["reused_tokens"])
    assert 32 <= reused[0] <= reused[1] - reused[0] - 32
    for i, record in enumerate(records):
        assert written[i] == greedy(load(vlm.model), vlm.processor, record["messages"], [tmp_path / asked[i][0]], 6)


def test_the_exact_reward_takes_an_answer_or_the_last_turn(llm, tmp_path):
    text = palmette.generate(llm.model, "Hi", chat=True, tokens=3)["text"]
    records = [
        {"prompt": "Hi", "answer": f" {text}"},
        {"prompt": "Hi", "completion": text},
        {"prompt": "Hi", "solution": 7},
    ]
    own = {"stage": "grpo", "reward": "exact", "new_tokens": 3, "temperature": 1e-3}
    assert train(tmp_path / "run", llm.start, data_file(tmp_path, records), {"task": own})["accuracy"] == 2 / 3


@pytest.mark.parametrize(
    ("reward", "error", "message"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
        (lambda *_: None, TypeError, "gave None"),
        (lambda *_: float("nan"), ValueError, "gave nan"),
        (None, ValueError, "grpo needs a task.reward"),
    ],
)
def test_a_faulty_reward_is_named(llm, tmp_path, reward, error, message):
    with pytest.raises(error, match=message):
        train(tmp_path, llm.settings, {"task.stage": "grpo"}, reward=reward)


def test_the_cache_changes_no_bit_and_follows_the_image_and_the_weights(vlm, tmp_path):
    def cached(name, *parts):
        train(tmp_path / name, vlm.settings, {"train.steps": 2, "task.validation_samples": 1}, *parts)
        return [value for _, value in metrics(tmp_path / name, "images_cached")]

    kept = {"task.cache": tmp_path / "cache"}
    assert cached("none", {"task.cache_gb": 0}) == [0, 0]
    assert cached("own") == cached("first", kept) == [2 / 9, 1]  # The first validation has seen two images.
    assert cached("again", kept) == [1, 1]
    damaged, short, *_ = (tmp_path / "cache").glob("v1-*/*")
    damaged.write_bytes(b"\1" + damaged.read_bytes()[1:-1] + b"\1")
    short.write_bytes(b"")
    assert 2 / 9 < cached("mended", kept)[0] < 1
    assert all(same_bits(tmp_path / "none", tmp_path / name) for name in ("own", "first", "again", "mended"))
    with pytest.warns(UserWarning, match="has reached task.cache_gb"):
        assert 0 < cached("small", {"task.cache_gb": 1e-5})[1] < 1

    assert cached("resized", kept, {"task.image_size": 16})[0] == 2 / 9
    train(tmp_path / "moved", vlm.settings, vlm.thawed)
    assert cached("other", kept, {"model.from": tmp_path / "moved"})[0] == 2 / 9
    edited = shutil.copytree(vlm.folder, tmp_path / "edited")
    picture(edited / vlm.records[0]["images"][0], (20, 20))
    assert 2 / 9 < cached("edited-run", kept, {"task.data": edited / "chats.jsonl"})[0] < 1


def test_the_cache_replaces_no_file_that_it_could_not_have_written(vlm, tmp_path):
    own = {"task.cache": tmp_path / "cache"}
    train(tmp_path / "first", vlm.settings, own)
    text, link, folder, *_ = (tmp_path / "cache").glob("v1-*/*")
    text.write_text("mine")
    link.unlink()
    link.symlink_to("elsewhere")
    folder.unlink()
    folder.mkdir()
    train(tmp_path / "again", vlm.settings, own)
    assert text.read_text() == "mine" and link.is_symlink() and folder.is_dir()
    assert same_bits(tmp_path / "first", tmp_path / "again")


STEPS = {"train.steps": 3, "optimizer.lr": 0.1, "train.batch": 5}
BUBBLES = {"parallel.stages": 2, "parallel.cuts": [3], "task.cache_gb": 0}


@pytest.mark.parametrize(
    ("ranks", "layout", "own"),
    [
        (3, {}, {"model.vision_rate": 1}),
        (2, {"parallel.shard": 3, "train.micro_batch": 2}, {}),
        (2, {"parallel.shard": 2}, {"task.stage": "align"}),
        (2, {}, {"task": {"stage": "grpo", "reward": "exact", "beta": 0.1, "new_tokens": 2}}),
        (2, BUBBLES, {}),
        (2, BUBBLES, {"task.stage": "align"}),
        (4, BUBBLES | {"parallel.shard": 1}, {"task.stage": "align"}),
        (2, {"parallel.tensor": 2}, {"model.vision_rate": 1}),
        (2, BUBBLES | {"task.bubbles": False}, {}),
        (4, BUBBLES | {"parallel.schedule": "2bp"}, {"model.lora_rank": 2}),
        (2, {"parallel.stages": 2}, {"model.vision_rate": 1}),
    ],
)
def test_balanced_ranks_and_filled_bubbles_leave_the_steps_unchanged(vlm, tmp_path, ranks, layout, own):
    alone = train(tmp_path / "alone", vlm.settings, STEPS, own)
    done = vlm.command(tmp_path / "ranks", ranks, STEPS, own, layout)
    wanted, found = change(tmp_path / "alone", vlm.model), change(tmp_path / "ranks", vlm.model)
    assert (found - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6
    assert done["validation_loss"] == pytest.approx(alone["validation_loss"], rel=1e-5)
    assert done["metrics"]["sample_tokens"] > 0
    if "parallel.cuts" in layout:
        ahead = [value for _, value in metrics(tmp_path / "ranks", "images_ahead")]
        assert ahead == ([0, 1, 1] if layout.get("task.bubbles", True) else [0, 0, 0])


@pytest.mark.parametrize("stage", ["align", "dpo", "grpo"])
def test_each_stage_resumes_to_the_same_bits(vlm, tmp_path, stage):
    path = write_lines(vlm.folder / f"{stage}.jsonl", pairs_of(vlm) if stage == "dpo" else vlm.records)
    own = {"task.stage": stage, "optimizer.lr": 1e-3, "train.batch": 4} | for_both(path)
    own |= {"train.steps": 4, "train.checkpoint_every": 2} | ({"model.lora_rank": 2} if stage == "dpo" else {})
    options = {"reward": lambda text, _: len(text)} if stage == "grpo" else {}
    own |= {"task.beta": 0.1, "task.new_tokens": 3} if options else {}
    train(tmp_path / "whole", vlm.start, own, **options)
    train(rewound(tmp_path / "whole", tmp_path / "broken"), vlm.start, own, resume=True, **options)
    assert same_bits(tmp_path / "whole", tmp_path / "broken") and change(tmp_path / "whole", vlm.model).any()
    with pytest.raises(ValueError, match=r"'model\.from'"):
        train(tmp_path / "broken", vlm.start, own, {"model.from": tmp_path / "whole"}, resume=True, **options)


def test_a_pipeline_with_a_frozen_stage_resumes_to_the_same_bits(vlm, tmp_path):
    own = STEPS | BUBBLES | {"task.stage": "align", "train.steps": 4, "train.checkpoint_every": 2}
    vlm.command(tmp_path / "whole", 2, own)
    vlm.command(rewound(tmp_path / "whole", tmp_path / "broken"), 2, own, flags=["--resume"])
    assert same_bits(tmp_path / "whole", tmp_path / "broken")


def test_a_frozen_stage_cannot_gossip(vlm, tmp_path):
    own = STEPS | BUBBLES | {"task.stage": "align", "parallel.sync": "gossip"}
    assert "a stage is wholly frozen" in vlm.command(tmp_path / "run", 4, own, through=refusal)


@pytest.mark.parametrize("family", ["vit", "siglip"])
def test_an_encoder_and_a_llama_are_joined_with_a_new_connector(tmp_path, family):
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"image_size": 16, "patch_size": 4}
    kind = transformers.ViTForImageClassification if family == "vit" else transformers.SiglipVisionModel
    encoder = kind(kind.config_class(**shape)).eval()
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    encoder.save_pretrained(tmp_path / "encoder")
    llama = random_model("llama", max_position_embeddings=512, tie_word_embeddings=family == "vit")
    records = conversations(tmp_path, 4)
    own = {"model.from": save(llama, tmp_path / "llama"), "model.vision": tmp_path / "encoder", "task.stage": "align"}
    done = train(tmp_path / "run", data_file(tmp_path, records), own, {"train.steps": 10})
    model, pixels = load(tmp_path / "run"), torch.randn(1, 3, 16, 16)
    assert done["parameters"] == 32 * 16 * 4
    loss = supervised_loss(model, processor_of(tmp_path / "run"), records, tmp_path).item()
    assert done["validation_loss"] == pytest.approx(loss, rel=1e-5)
    if family == "vit":
        encoder = encoder.vit
        encoder.embeddings.register_forward_hook(lambda module, inputs, x: x[:, 1:])
    torch.testing.assert_close(model.model.vision_model(pixels).last_hidden_state, encoder(pixels).last_hidden_state)
    ids = torch.arange(1, 20)[None]
    torch.testing.assert_close(model(ids).logits[..., :320], llama(ids).logits)


@pytest.mark.parametrize("template", ["auto", "smolvlm", "idefics3", "smollm", "zephyr", "llama3"])
def test_a_model_without_a_template_is_saved_with_the_one_that_it_learnt(tmp_path, template):
    records = conversations(tmp_path, 3, sees=False)
    own = {"model.from": save(random_model("gpt2", max_position_embeddings=256), tmp_path / "gpt2")}
    done = train(tmp_path / "run", data_file(tmp_path, records), own, {"task.template": template})
    loss = supervised_loss(load(tmp_path / "run"), processor_of(tmp_path / "run"), records, tmp_path).item()
    assert done["validation_loss"] == pytest.approx(loss, rel=1e-5)
    again = train(tmp_path / "again", data_file(tmp_path, records), {"model.from": tmp_path / "run", "train.batch": 3})
    assert again["loss"] == pytest.approx(loss, rel=1e-5)


def test_a_frozen_head_learns_to_end_its_turn_in_a_new_template(tmp_path):
    folder = save(random_model("llama"), tmp_path / "base")
    edit_json(folder / "tokenizer_config.json", eos_token="<s>")
    own = {"model.from": folder, "model.lora_rank": 8, "task.reward": "exact", "optimizer.lr": 0.01, "train.steps": 60}
    data = data_file(tmp_path, [{"prompt": "Well?", "completion": "yes"}])
    assert train(tmp_path / "run", data, own)["accuracy"] == 1
    assert palmette.generate(tmp_path / "run", "Well?", chat=True)["text"] == "yes"
    assert processor_of(tmp_path / "run").apply_chat_template([said("user", "a")], tokenize=False).endswith("a<s>\n")


def test_a_sentencepiece_chat_model_keeps_its_own_template(tmp_path):
    model = random_model("llama", vocab_size=32000, max_position_embeddings=256)
    model.save_pretrained(tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(shared(f"data/tokenizers/tinyllama/{name}"), tmp_path / "model")
    edit_json(tmp_path / "model/tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "1 + 1?"), ("assistant", "2")]
    records = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    done = train(tmp_path / "run", data_file(tmp_path, records), {"model.from": tmp_path / "model"})
    loss = supervised_loss(model, processor_of(tmp_path / "model"), records, tmp_path).item()
    assert done["loss"] == pytest.approx(loss, rel=1e-5)


def from_hub(name):
    return Path(hub_model(name, ["*.json", "model.safetensors"]))


@pytest.mark.slow
def test_smolvlm_from_the_hub_has_transformers_loss_and_gradient(tmp_path):
    folder = from_hub("HuggingFaceTB/SmolVLM-256M-Instruct")
    messages = [said("user", "What is this?", 1), said("assistant", "Coloured noise.")]
    records = [{"messages": messages, "images": [picture(tmp_path / "a.png", (90, 60))]}]
    own = {"model.from": folder, "task.stage": "align", "task.image_size": 512, "train.batch": 1}
    done = train(tmp_path / "run", data_file(tmp_path, records), own, PLAIN_STEP)
    model = load(folder).requires_grad_(False)
    connector = model.model.connector.modality_projection.proj.weight.requires_grad_()
    loss = supervised_loss(model, processor_of(tmp_path / "run"), records, tmp_path)
    loss.backward()
    assert done["loss"] == pytest.approx(loss.item(), rel=1e-3)
    found = connector - tensors(tmp_path / "run")["model.connector.modality_projection.proj.weight"]
    assert (found - connector.grad).norm() < 1e-2 * connector.grad.norm()
    shutil.rmtree(tmp_path / "run")


@pytest.mark.slow
def test_smollm_from_the_hub_chats_as_in_transformers():
    folder, messages = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), [{"role": "user", "content": "Name a fruit."}]
    done = palmette.generate(folder, "Name a fruit.", chat=True, tokens=6)
    assert done["ids"] == greedy(load(folder), processor_of(folder), messages, [], 6)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_generate_sees_images_packed_or_not(vlm, tmp_path, family):
    folder = shutil.copytree(vlm.model, tmp_path / "model")
    edit_json(folder / "config.json", model_type=family)
    files = [tmp_path / picture(tmp_path / name, size) for name, size in (("a.png", (70, 30)), ("b.jpg", (8, 8)))]
    wanted = greedy(load(folder), vlm.processor, [said("user", "Where?", 2)], files, 8)
    images = ["--image", files[0], "--image", files[1]]
    assert result("generate", folder, "--prompt", "Where?", *images, "--tokens", 8)["ids"] == wanted
    palmette.pack_model(folder, tmp_path / "packed")
    assert palmette.generate(tmp_path / "packed", "Where?", images=files, tokens=8)["ids"] == wanted
    assert palmette.generate(folder, "Where?", chat=True, tokens=8)["ids"] != wanted


def test_prune_calibrates_on_conversations_and_training_keeps_the_zeros(vlm, tmp_path):
    record = copy.deepcopy(vlm.records[0])
    inputs = inputs_of(vlm.processor, record["messages"], [vlm.folder / name for name in record["images"]])
    ids = inputs["input_ids"][:, :-1]
    options = {
        "calibration": write_lines(vlm.folder / "same.jsonl", [record] * 4),
        "samples": 2,
        "window": ids.shape[1],
    }
    done = palmette.prune_model(vlm.model, tmp_path / "pruned", sparsity=0.5, **options)
    labels = inputs["input_ids"].masked_fill(inputs["input_ids"] == vlm.processor.image_token_id, -100)
    labels[0, -1] = -100
    for folder, key in ((vlm.model, "dense_perplexity"), (tmp_path / "pruned", "perplexity")):
        assert done[key] == pytest.approx(load(folder)(**inputs, labels=labels).loss.exp().item(), rel=1e-4)
    train(tmp_path / "run", vlm.settings, {"model.from": tmp_path / "pruned"})
    name = "model.text_model.layers.1.mlp.up_proj.weight"
    before, after = tensors(tmp_path / "pruned")[name], tensors(tmp_path / "run")[name]
    assert (after == 0).equal(before == 0) and (before == 0).float().mean() == 0.5 and not before.equal(after)
    with pytest.warns(UserWarning, match="calibrated for text alone"):
        palmette.prune_model(vlm.model, tmp_path / "narrow", sparsity=0.5, pattern="channels", samples=2, window=16)
    assert load(tmp_path / "narrow").config.text_config.intermediate_size == 32


@pytest.mark.slow
def test_the_example_clicks_on_buttons_that_it_sees_and_the_report_draws_them(tmp_path):
    own = {"task.screens": 10000, "train.steps": 300, "task.validation_samples": 300, "train.validate_every": 0}
    done = palmette.train(ROOT / "examples/screens.toml", tmp_path, settings=own)
    assert done["accuracy"] > 0.12 > done["metrics"]["shuffled_accuracy"]
    answers = json.loads((tmp_path / "answers/answers.json").read_text())["answers"]
    assert (
        palmette.generate(tmp_path, answers[0]["question"], images=tmp_path / "answers/0.png")["text"].strip()
        == answers[0]["answer"]
    )
    for entry in answers:
        (left, top, right, bottom), (x, y) = entry["box"], map(int, re.findall(r"\d+", entry["answer"]))
        assert entry["reward"] == (left <= x <= right and top <= y <= bottom)
    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/png") == len(answers) == page.count(">hit<") + page.count(">miss<")
