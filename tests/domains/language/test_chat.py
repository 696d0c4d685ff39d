"""The task chat, and talking to a model."""

import json
import shutil

import palmette
import palmette_hooks
import peft
import pytest
import torch
from chats import data_file, supervised_loss
from support import edit_json, hub_model, load, prose, random_model, result, run, save, tensors, write_lines
from training import rewound, same_bits, train_example
from transformers import AutoTokenizer

TEMPLATE = (
    "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function|tojson }}{% endfor %}<s>{% endfor %}"
    "{{ 'assistant:' * add_generation_prompt }}"
)


def turns(*texts, roles=("user", "assistant")):
    return [{"role": roles[i % len(roles)], "content": text} for i, text in enumerate(texts)]


RECORDS = [{"messages": turns(prose(1, i).strip(), f"A wall {i}.")} for i in range(10)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = random_model("llama", max_position_embeddings=256).bfloat16()
    edit_json(
        save(model, folder := tmp_path_factory.mktemp("chat")) / "tokenizer_config.json",
        eos_token="<s>",
        chat_template=TEMPLATE,
    )
    return folder


def tune(folder, source, settings, **options):
    start = {"task.kind": "chat", "model.from": source, "train.batch": 4, "train.log_every": 1}
    return palmette.train(None, folder, settings=start | data_file(folder.parent, RECORDS) | settings, **options)


TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}
CALL = {"name": "f", "arguments": {"z": 1, "a": 2}}
CALLED = [*turns("a"), {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}]
AS_TEXT = [{"type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}]


@pytest.mark.parametrize(
    ("record", "same"),
    [
        ({"instruction": "a", "input": "b", "output": "c"}, {"messages": turns("a\n\nb", "c")}),
        ({"prompt": "a", "response": "c"}, {"messages": turns("a", "c")}),
        ({"Instruction": "a", "input": "", "output": "c"}, {"messages": turns("a", "c")}),
        ({"prompt": turns("a"), "completion": turns("c", roles=["assistant"])}, {"messages": turns("a", "c")}),
        (
            {"system": "s", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "c"}]},
            {"messages": turns("s", "a", "c", roles=["system", "user", "assistant"])},
        ),
        (
            {
                "tools": json.dumps([TOOL]),
                "conversations": [
                    {"from": "human", "value": "a"},
                    {"from": "function_call", "value": json.dumps(CALL)},
                ],
            },
            {"tools": [TOOL], "messages": CALLED},
        ),
        (
            {"tools": [TOOL], "messages": [*turns("a"), {"role": "assistant", "content": None, "tool_calls": AS_TEXT}]},
            {"tools": [TOOL], "messages": CALLED},
        ),
        (
            {"messages": [*turns("a"), {"role": "assistant", "thinking": "r", "content": "c"}]},
            {"messages": [*turns("a"), {"role": "assistant", "reasoning_content": "r", "content": "c"}]},
        ),
    ],
    ids=[
        "Alpaca",
        "a response",
        "Alpaca without input",
        "TRL",
        "ShareGPT",
        "ShareGPT's calls",
        "OpenAI's calls",
        "reasoning",
    ],
)
def test_records_as_people_save_them(record, same, source):
    expected = AutoTokenizer.from_pretrained(source).apply_chat_template(same["messages"], tools=same.get("tools"))
    assert palmette_hooks.encode_record(str(source), json.dumps(record))[0] == expected["input_ids"]


@pytest.mark.parametrize(
    ("mark", "written"), [("<tool_call>", "<tool_call>\n{}\n</tool_call>"), ("<|tool_call|>", "<|tool_call|>[{}]")]
)
def test_calls_become_words_for_a_template_that_only_asks_for_them(mark, written, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    plain = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<s>{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=f"Call by {mark}. {plain}")
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns("a", written.format(json.dumps(CALL))))
    assert palmette_hooks.encode_record(str(folder), json.dumps({"messages": CALLED}))[0] == expected["input_ids"]


def test_what_a_template_leaves_out_is_named(source, tmp_path):
    (path := tmp_path / "t.jinja").write_text(
        TEMPLATE.replace("m in messages", "m in messages if m.role != 'system'").replace(
            "m.reasoning_content }}", "m.reasoning_content if loop.last }}"
        )
    )
    assert (
        "leaves out a system turn"
        in run("generate", source, "--prompt", "a", "--system", "b", "--template", path).stderr
    )
    thought = [
        turn | {"reasoning_content": f"So {turn['content']}"} if i % 2 else turn
        for i, turn in enumerate(turns(*"abcd"))
    ]
    done = run("eval", source, "--text", write_lines(tmp_path / "a.jsonl", [{"messages": thought}]), "--template", path)
    assert done.returncode == 0 and "reasoning" in done.stderr


def test_epochs_count_the_samples_and_the_result_keeps_its_type(source, tmp_path):
    assert tune(tmp_path / "usual", source, {})["step"] == 8  # Three epochs of ten samples, in fours.
    assert {value.dtype for value in tensors(tmp_path / "usual").values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "usual" / "config.json").read_text())["dtype"] == "bfloat16"
    assert tune(tmp_path / "run", source, {"train.epochs": 2, "model.dtype": "float32"})["step"] == 5
    assert {value.dtype for value in tensors(tmp_path / "run").values()} == {torch.float32}
    assert tune(tmp_path / "steps", source, {"train.epochs": 2, "train.steps": 3})["step"] == 3
    assert tune(tmp_path / "run", source, {"train.epochs": 4}, resume=True)["step"] == 10


def test_adapters_go_on_the_chosen_layers_and_load_in_peft(source, tmp_path):
    lora = {"model.lora_rank": 4, "model.lora_targets": ["q_proj", "mlp.down_proj"], "model.dtype": "float32"}
    tune(tmp_path / "run", source, lora | {"optimizer.lr": 0.01})
    before, after = tensors(source), tensors(tmp_path / "run")
    assert {name.split(".")[-2] for name in after if not after[name].equal(before[name].float())} == {
        "q_proj",
        "down_proj",
    }
    merged = peft.PeftModel.from_pretrained(load(source), tmp_path / "run" / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), after)


@pytest.mark.parametrize("dropout", [{"model.dropout": 0.3}, {"model.lora_rank": 4, "model.lora_dropout": 0.3}])
def test_dropout_acts_in_training_alone_and_repeats_itself(dropout, source, tmp_path):
    plain = {key: value for key, value in dropout.items() if "dropout" not in key}
    common = {"model.dtype": "float32", "train.checkpoint_every": 4, "optimizer.lr": 0.01}
    tune(tmp_path / "plain", source, common | plain)
    done = tune(tmp_path / "run", source, common | dropout)
    assert not same_bits(tmp_path / "run", tmp_path / "plain")
    held_out = supervised_loss(load(tmp_path / "run"), AutoTokenizer.from_pretrained(source), RECORDS, tmp_path)
    assert done["validation_loss"] == pytest.approx(held_out.item(), rel=1e-4)
    tune(
        rewound(tmp_path / "run", tmp_path / "resumed"),
        source,
        common | dropout | {"train.recompute": True},
        resume=True,
    )
    assert same_bits(tmp_path / "resumed", tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model.lora_rank": 2, "model.lora_targets": "query"}, "layers are down_proj, gate_proj"),
        ({"model.lora_dropout": 0.1}, "no model.lora_rank"),
        ({"task.screens": 10}, "screens"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, reason, source, tmp_path):
    with pytest.raises(ValueError, match=reason):
        tune(tmp_path / "run", source, settings)


def test_eval_scores_the_answers_of_conversations(source, tmp_path):
    expected = supervised_loss(load(source), AutoTokenizer.from_pretrained(source), RECORDS, tmp_path).exp().item()
    found = result("eval", source, "--text", write_lines(tmp_path / "chats.jsonl", RECORDS))
    assert found["perplexity"] == pytest.approx(expected, rel=1e-4)


def continued(folder, messages, tokens, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = load(folder).generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    return ids[0, inputs["input_ids"].shape[1] :].tolist()


def test_messages_a_system_turn_and_the_penalty_match_transformers(source, tmp_path):
    messages = turns("Be brief.", "The pear?", roles=["system", "user"])
    (tmp_path / "m.json").write_text(json.dumps(messages))
    expected = continued(source, messages, 40, repetition_penalty=1.7)
    assert expected != continued(source, messages, 40)
    for words in (["--messages", tmp_path / "m.json"], ["--prompt", "The pear?", "--system", "Be brief."]):
        found = result("generate", source, *words, "--tokens", 40, "--repetition-penalty", 1.7)
        assert found["completions"][0]["ids"] == expected


def test_the_models_own_defaults_are_taken_on_request(model):
    edit_json(model / "generation_config.json", do_sample=True, temperature=1.5, top_k=7, repetition_penalty=1.2)
    texts = [
        result("generate", model, "--prompt", "The", "--tokens", 30, *flags)["completions"][0]["ids"]
        for flags in ([], ["--model-defaults"], ["--temperature", 1.5, "--top-k", 7, "--repetition-penalty", 1.2])
    ]
    assert texts[0] != texts[1] == texts[2]


def test_the_example_learns_its_answers(tmp_path):
    train_example(tmp_path, "chat.toml")
    assert result("generate", tmp_path / "run", "--chat", "--prompt", "Spell it out.\n\npear")["text"] == "p-e-a-r"


@pytest.mark.slow
def test_a_real_model_remembers_its_conversation():
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"])
    done = run(
        "chat", folder, "--json", "--temperature", 0, "--tokens", 30, input="Hello!\n/reset\nI am Ada.\nWho am I?\n"
    )
    messages = json.loads(done.stdout)["messages"]
    assert [m["content"] for m in messages[::2]] == ["I am Ada.", "Who am I?"]
    expected = AutoTokenizer.from_pretrained(folder).decode(
        continued(folder, messages[:3], 30), skip_special_tokens=True
    )
    assert messages[3]["content"] == expected.strip()
    pieces = []
    assert palmette.chat(folder, ["I am Ada.", "Who am I?"], tokens=30, on_text=pieces.append)["messages"] == messages
    assert messages[3]["content"] in "".join(pieces)
