"""Every field of a conversation is used, named in a note, or refused by name."""

import base64
import json

import palmette
import pytest
from chats import (
    PLAIN_STEP,
    answer_losses,
    assert_stepped_by,
    data_file,
    load,
    picture,
    processor_of,
    said,
    scrambled,
    train,
)
from support import refusal, run, write_lines
from training import metrics

ASKED, ANSWER, SYSTEM = said("user", "Hi"), said("assistant", "Arr"), said("system", "You are a pirate.")
PLAIN = {"messages": [ASKED, ANSWER]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scrambled(tmp_path_factory.mktemp("model"), sees=False)


def trained_on(model, folder, records, *parts, **options):
    start = {"model.from": model, "train.batch": len(records)}
    return train(folder / "run", start, data_file(folder, records), PLAIN_STEP, *parts, force=True, **options)


def config_for(model, folder, records, **task):
    write_lines(folder / "chats.jsonl", records)
    task |= {"kind": "vlm", "data": "chats.jsonl", "validation": "chats.jsonl", "allow_overlap": True}
    lines = [f"task.{key} = {json.dumps(value)}" for key, value in task.items()]
    (folder / "run.toml").write_text("\n".join([*lines, f'model.from = "{model}"', "train.steps = 1"]))
    return folder / "run.toml"


@pytest.mark.parametrize(("no", "yes"), [({"weight": 0}, {"weight": 1}), ({"weight": 0.0}, {}), ({"train": False}, {})])
def test_an_answer_of_weight_zero_is_context_without_a_loss(model, tmp_path, no, yes):
    turns = [ASKED | no, said("assistant", "A brick.") | no, said("user", "Again."), said("assistant", "A pear.") | yes]
    done = trained_on(model, tmp_path, [{"messages": turns}])
    theirs = load(model)
    loss = answer_losses(theirs, processor_of(model), {"messages": turns}, tmp_path)[1].mean()
    loss.backward()
    assert done["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_stepped_by(tmp_path / "run", theirs)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "completion": "Arr"},
        PLAIN,
        {"messages": [SYSTEM, ASKED, ANSWER]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Arr"}], "tools": "[]"},
    ],
)
def test_a_system_field_is_the_first_turn(model, tmp_path, record):
    (losses,) = answer_losses(load(model), processor_of(model), {"messages": [SYSTEM, ASKED, ANSWER]}, tmp_path)
    done = trained_on(model, tmp_path, [record | {"system": "You are a pirate."}])
    assert done["loss"] == pytest.approx(losses.mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": "Hi", "chosen": "Arr", "rejected": "No"},
        {"conversations": [ASKED], "chosen": ANSWER, "rejected": said("assistant", "No")},
        {"prompt": "Hi", "chosen": [ASKED, ANSWER], "rejected": [ASKED, said("assistant", "No")], "score_chosen": 8}
        | PLAIN,
    ],
)
def test_both_sides_of_a_pair_get_its_system_field(model, tmp_path, pair):
    def loss(record):
        return trained_on(model, tmp_path, [record], {"task.stage": "dpo", "optimizer.lr": 0.01})["validation_loss"]

    wanted = loss({"prompt": [SYSTEM, ASKED], "chosen": "Arr", "rejected": "No"})
    assert loss(pair | {"system": "You are a pirate."}) == wanted != loss(pair)


def test_a_prompt_for_a_reward_gets_its_system_field(model, tmp_path):
    def written(record):
        answers = []
        own = {"task": {"stage": "grpo", "new_tokens": 8, "group": 2}}
        trained_on(model, tmp_path, [record], own, reward=lambda _, facts: answers.append(facts["completion_ids"]) or 0)
        return answers

    wanted = written({"prompt": [SYSTEM, ASKED], "label": False, "target": 3})
    assert written({"prompt": "Hi", "system": "You are a pirate."}) == wanted != written({"prompt": "Hi"})
    with pytest.raises(ValueError, match="no place for its 'tools'"):
        written({"prompt": "Hi", "tools": [{"name": "add"}]})


@pytest.mark.parametrize(
    "bad",
    [
        {"prompt": "Two?", "completion": "Five.", "label": False},
        {"prompt": "Two?", "completion": "Five.", "weight": 0},
        {"messages": [ASKED, said("assistant", "Five.") | {"weight": 0}]},
    ],
)
def test_a_record_that_is_marked_bad_is_left_out_with_a_count(model, tmp_path, bad):
    wanted = trained_on(model, tmp_path, [PLAIN])["loss"]
    with pytest.warns(UserWarning, match="leaving out 2 of the samples"):
        found = trained_on(model, tmp_path, [bad, PLAIN | {"label": True}, bad])["loss"]
    assert found == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("tools", PLAIN | {"tools": [{"name": "add"}]}),
        ("label", PLAIN | {"label": 0}),
        ("score", PLAIN | {"score": 0.1}),
        ("prompt", PLAIN | {"prompt": "Another"}),
        ("rejected", PLAIN | {"rejected": "No"}),
        ("text", PLAIN | {"text": "Something else"}),
        ("context", {"prompt": "Hi", "completion": "Arr", "Context": "At sea."}),
        ("reasoning_content", {"messages": [ASKED, ANSWER | {"reasoning_content": "Hm."}]}),
        ("tool_calls", {"messages": [ASKED, ANSWER | {"tool_calls": [{"name": "add"}]}]}),
        ("name", {"messages": [ASKED | {"name": "Ann"}, ANSWER]}),
        ("weight", {"messages": [ASKED, ANSWER | {"weight": 0.5}]}),
        ("weight", {"messages": [ASKED | {"weight": 1}, ANSWER]}),
        ("audio", {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", "audio": "a"}]}, ANSWER]}),
    ],
)
def test_any_other_field_is_refused_by_name_until_it_is_left_out(model, tmp_path, name, record):
    with pytest.raises(ValueError, match=rf"line 1: .*'{name}'.*task\.ignore_fields = \[\"{name}\"\]"):
        trained_on(model, tmp_path, [record])
    found = trained_on(model, tmp_path, [record], {"task.ignore_fields": [name]})["loss"]
    assert found == trained_on(model, tmp_path, [PLAIN])["loss"]


@pytest.mark.parametrize(
    ("record", "own", "message"),
    [
        ({"messages": [SYSTEM, ASKED, ANSWER], "system": "Be kind."}, {}, "'system' differs from the system turn"),
        (PLAIN, {"task.ignore_fields": "sytem"}, "names 'sytem'"),
        ({"prompt": "Hi", "chosen": [ANSWER | {"weight": 0}], "rejected": "No"}, {"task.stage": "dpo"}, "is marked"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b", "label": False}, {"task.stage": "dpo"}, "'label' would not"),
        ({"messages": [ASKED, ANSWER | {"weight": 0}]}, {"task": {"stage": "grpo", "reward": "exact"}}, "is marked"),
    ],
)
def test_fields_that_contradict_each_other_are_refused(model, tmp_path, record, own, message):
    with pytest.raises(ValueError, match=message):
        trained_on(model, tmp_path, [record], own)


def test_bookkeeping_and_empty_fields_stop_no_one_and_are_named(model, tmp_path):
    answer = ANSWER | {"tool_calls": None, "reasoning_content": "", "weight": None}
    record = {"messages": [ASKED, answer], "prompt": "Hi", "prompt_id": "a1", "source": "web", "tools": []}
    done = run("train", config_for(model, tmp_path, [record]), "-o", tmp_path / "run")
    assert done.returncode == 0
    assert "'prompt_id', 'source' (bookkeeping)" in done.stderr and "'prompt' (repeating" in done.stderr
    assert "'weight' (where empty)" in done.stderr


def test_an_image_may_come_as_a_data_set_stores_it(tmp_path):
    model = scrambled(tmp_path)
    name = picture(tmp_path / "a.png", (20, 20))
    encoded = base64.b64encode((tmp_path / name).read_bytes()).decode()
    inline = {"bytes": "data:image/png;base64," + encoded, "path": "gone.png"}

    def record(part, **fields):
        parts = [{"type": "image", "text": None} | part, {"type": "text", "text": "Hi", "index": None, "image": None}]
        return {"messages": [{"role": "user", "content": parts}, ANSWER], "prompt": None, "system": None} | fields

    wanted = trained_on(model, tmp_path, [record({}, images=[name])])["loss"]
    for stored in [
        record({"index": 0}, images=[inline]),
        record({"image": inline}, images=None),
        record({"image": {"bytes": None, "path": None}}, images=[], image={"bytes": encoded, "path": None}),
    ]:
        assert trained_on(model, tmp_path, [stored])["loss"] == wanted
    with pytest.raises(ValueError, match="has the 'index' 1"):
        trained_on(model, tmp_path, [record({"index": 1}, images=[name])])


def test_calibration_refuses_a_field_by_name_until_it_is_left_out(model, tmp_path):
    path = write_lines(tmp_path / "chats.jsonl", [PLAIN | {"tools": [{"name": "add"}]}] * 9)
    flags = ["--calibration", path, "--samples", 2, "--window", 16, "--method", "wanda"]
    assert "give --ignore-field tools" in refusal("prune", model, "-o", tmp_path / "out", *flags)
    assert run("prune", model, "-o", tmp_path / "out", *flags, "--ignore-field", "tools").returncode == 0


def test_pairs_are_not_called_tokens(model, tmp_path):
    config = config_for(model, tmp_path, [{"prompt": "Hi", "chosen": "Arr", "rejected": "No"}], stage="dpo")
    done = palmette.train(config, tmp_path / "run", settings={"train.batch": 3})
    assert done["pairs"] == 3 and done["pairs_per_second"] > 0
    assert not {"tokens", "tokens_per_second"} & {*done, *done["metrics"]}
    assert metrics(tmp_path / "run", "pairs")[0] == (1, 3) and not metrics(tmp_path / "run", "tokens")
    page = (tmp_path / "run/report.html").read_text()
    assert "Pairs a second" in page and "Tokens" not in page


def test_an_answer_is_printed_apart_from_its_prompt(model, tmp_path):
    (tmp_path / "prompts.txt").write_text("One?\nTwo?\n")
    shown = run("generate", model, "--chat", "--prompt-file", tmp_path / "prompts.txt", "--tokens", 1).stdout
    assert "--- 1 ---\nOne?\n\n" in shown and "--- 2 ---\nTwo?\n\n" in shown
