import gzip
import json
import math
import os
import re
import subprocess
from contextlib import suppress

import numpy as np
import palmette
import pytest
import torch
import transformers
from support import (
    ROOT,
    load,
    programs_of,
    prose,
    random_model,
    refusal,
    result,
    run,
    save,
    shared,
    tensors,
    write_lines,
)
from training import config_file, from_model, metrics, train

OPTIMIZERS = [method["name"] for method in palmette.methods() if method["family"] == "optimizer"]
PLAIN_SGD = {"optimizer__name": "sgd", "optimizer__lr": 0.1, "train__schedule": "constant", "train__warmup": 0}


def shard(path, tokens, header=()):
    words = np.zeros(256 if header else 0, np.int32)
    words[:3] = (*header, len(tokens)) if header else 0
    path.write_bytes(words.tobytes() + np.array(tokens, np.uint32 if header[1:] == (7,) else np.uint16).tobytes())
    return path


def gap(first, second):
    a, b = tensors(first), tensors(second)
    return max((a[name] - b[name]).abs().max().item() for name in a)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
        ("llama", {"tie_word_embeddings": True, "hidden_act": "relu2"}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
    ],
)
def test_steps_equal_those_of_transformers(tmp_path, family, changes):
    """So few tokens make one window, which starts anywhere: a step sees a suffix, known by its length."""
    model = random_model(family, **changes)
    source = save(model, tmp_path / "source")
    tokens = [7, 300, 9, 41, 5, 77, 8, 12]
    data = shard(tmp_path / "data.bin", tokens)
    options = {**from_model(source), **PLAIN_SGD, "train__steps": 1, "train__batch": 1, "train__clip": 0.5}
    done = train(tmp_path / "run", data, task__validation=str(data), task__allow_overlap=True, **options)
    suffixes = [torch.tensor([tokens[start:]]) for start in range(len(tokens) - 1)]
    ids = suffixes[len(suffixes) - done["tokens"]]
    loss = model(ids, labels=ids).loss
    assert done["loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    assert metrics(tmp_path / "run", "grad_norm")[0][1] == pytest.approx(norm.item(), rel=1e-4)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    ours = load(tmp_path / "run")
    for expected, actual in zip(model.parameters(), ours.parameters(), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)
    assert done["validation_loss"] == pytest.approx(ours(suffixes[0], labels=suffixes[0]).loss.item(), rel=1e-5)


def test_accumulation_weighs_tokens_alike_and_recomputation_changes_no_bit(tmp_path, trained):
    data = shard(tmp_path / "data.bin", range(5, 50))  # So short that most batches hold windows of several lengths.
    options = {**from_model(trained), **PLAIN_SGD, "task__window": 32, "train__batch": 5, "train__steps": 4}
    whole = train(tmp_path / "whole", data, train__clip=0, **options)
    assert whole["tokens"] < 0.8 * 4 * 5 * 32
    train(tmp_path / "parts", data, train__clip=0, train__micro_batch=2, **options)
    assert gap(tmp_path / "whole", tmp_path / "parts") < 1e-5
    train(tmp_path / "again", data, train__clip=0, train__recompute=True, **options)
    assert gap(tmp_path / "whole", tmp_path / "again") == 0
    train(tmp_path / "rounded", data, train__clip=0, train__dtype="bfloat16", **options)
    assert 1e-5 < gap(tmp_path / "whole", tmp_path / "rounded") < 2e-2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_learns_a_text_from_python(tmp_path, text, name):
    settings = {"optimizer.name": name, "train.steps": 150}
    done = palmette.train(config_file(tmp_path, text), tmp_path / "run", settings=settings)
    assert done["validation_loss"] < 1.5  # The letters' frequencies alone give 2.9.
    assert [route["role"] for route in done["routes"]] == ["hidden", "embedding", "head", "vector"]


@pytest.mark.parametrize("tokenizer", ["char", "byte", "model"])
def test_the_result_loads_in_transformers_and_feeds_prune_and_generate(tmp_path, text, trained, tokenizer):
    folder = tmp_path / "run"
    chosen = str(trained / "tokenizer.json") if tokenizer == "model" else tokenizer
    done = train(folder, text, task__tokenizer=chosen, model__qk_norm=tokenizer != "byte", train__steps=60)
    model, theirs = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    whole = text.read_text(encoding="utf-8")
    ids = theirs(whole)["input_ids"]
    assert theirs.decode(ids) == whole
    windows = [torch.tensor([ids[-300:][start : start + 33]]) for start in range(0, 299, 32)]
    losses = [model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows]
    assert done["validation_loss"] == pytest.approx(sum(losses) / 299, rel=1e-4)
    written = result("generate", folder, "--prompt", "The ", "--tokens", 12)
    expected = model.generate(torch.tensor([theirs("The ")["input_ids"]]), max_new_tokens=12, do_sample=False)
    assert "The " + written["text"] == theirs.decode(expected[0])
    pruned = result(
        "prune", folder, "-o", tmp_path / "pruned", "--calibration", text, "--samples", 8, "--method", "wanda"
    )
    assert pruned["dense_perplexity"] < pruned["perplexity"]
    assert "checkpoints" in result("pack", folder, "-o", tmp_path / "packed")["left_out"]


def test_every_form_of_the_same_tokens_gives_the_same_run(tmp_path):
    documents = [prose(40, seed) for seed in range(3)]
    lines = write_lines(tmp_path / "a.jsonl", [{"id": 1, "body": document} for document in documents])
    train(tmp_path / "lines", lines, task__text_field="body")
    for index, document in enumerate(documents):
        (tmp_path / f"part-{index}.txt.gz").write_bytes(gzip.compress(document.replace("\n", "\r\n").encode("utf-16")))
    train(tmp_path / "parts", "part-*.gz")
    assert gap(tmp_path / "lines", tmp_path / "parts") == 0
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "lines")("<|endoftext|>".join(documents))[
        "input_ids"
    ]
    shard(tmp_path / "0.bin", tokens[:100])
    shard(tmp_path / "1.bin", tokens[100:777], (20240520, 1))
    shard(tmp_path / "2.bin", tokens[777:], (20240801, 7))
    train(tmp_path / "shards", "", task__text=["0.bin", "1.bin", "2.bin"], task__tokenizer="lines")
    assert gap(tmp_path / "lines", tmp_path / "shards") == 0
    train(tmp_path / "bare", "?.bin")
    assert gap(tmp_path / "lines", tmp_path / "bare") == 0


def test_shards_larger_than_memory_are_streamed(tmp_path):
    with open(shard(tmp_path / "huge.bin", [1, 2, 3] * 400), "ab") as file:
        file.truncate(1 << 40)  # A sparse file.
    assert train(tmp_path / "run", "huge.bin", task__tokenizer="byte")["step"] == 20


def test_budgets_and_schedules(tmp_path, text):
    done = train(tmp_path / "tokens", text, train__steps=None, train__tokens=1000)
    assert (done["stop_reason"], done["step"]) == ("tokens", 8)
    done = train(tmp_path / "seconds", text, train__steps=None, train__seconds=0.2)
    assert done["stop_reason"] == "seconds" and done["train_seconds"] >= 0.2
    done = train(tmp_path / "loss", text, train__steps=500, train__target_loss=2, train__validate_every=7)
    losses = [loss for _, loss in metrics(tmp_path / "loss", "validation_loss")]
    assert done["stop_reason"] == "target_loss" and losses[-1] <= 2 < losses[-2]
    cosine = {"train__schedule": "cosine", "train__warmup": 4, "train__base_batch": 2, "train__log_every": 1}
    train(tmp_path / "cosine", text, optimizer__lr=0.01, **cosine)
    expected = [0.012, 0.014, 0.016, 0.018] + [0.01 * (1 + math.cos(math.pi * step / 16)) for step in range(16)]
    assert [rate for _, rate in metrics(tmp_path / "cosine", "lr")] == pytest.approx(expected)


@pytest.mark.slow
def test_tensorboard_reads_the_metrics(tmp_path, text):
    python = programs_of("PALMETTE_READERS") / "python"
    folder = tmp_path / "run"
    train(folder, text, train__steps=130, train__validate_every=50)
    train(folder, text, "--resume", train__steps=150, train__validate_every=50)
    script = """import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
run = EventAccumulator(sys.argv[1]).Reload()
print(json.dumps({tag: [(event.step, event.value) for event in run.Scalars(tag)] for tag in run.Tags()["scalars"]}))"""
    read = json.loads(subprocess.check_output([python, "-I", "-c", script, folder]))
    for name in ("loss", "validation_loss", "lr", "tokens_per_second"):
        assert np.array(read[name]) == pytest.approx(np.array(metrics(folder, name)), rel=1e-6)


def test_the_routing_and_progress_are_shown(tmp_path, text):
    shown = run("train", config_file(tmp_path, text), "-o", tmp_path / "run").stderr
    assert re.search(r"hidden +-> normuon", shown) and re.search(r"embedding +-> adamw", shown)
    assert "validation: step 20" in shown


def test_a_terminal_gets_a_bar_with_the_loss_the_speed_and_the_time_left(tmp_path, text):
    screen, terminal = os.openpty()
    command = [
        "palmette",
        "train",
        config_file(tmp_path, text, train__steps=None, train__seconds=2),
        "-o",
        tmp_path / "run",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        shown = b""
        with open(screen, "rb", 0) as reader, suppress(OSError):  # Linux reports a closed terminal as an error.
            while more := reader.read(4096):
                shown += more
    assert any(all(word in line for word in ("loss", "tok", "left")) for line in shown.decode().split("\r")), shown


@pytest.mark.slow
def test_the_example_beats_nanogpts_loss_on_tiny_shakespeare(tmp_path):
    setting = f"task.text={shared('data/text/tinyshakespeare.txt')}"
    assert (
        result("train", ROOT / "examples/lm.toml", "-o", tmp_path / "run", "--set", setting)["validation_loss"] < 1.88
    )


@pytest.mark.slow
def test_the_demo_needs_nothing_and_can_be_run_again(tmp_path):
    (tmp_path / "demo").mkdir()
    done = result("demo", "--steps", 30, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert done["report"] == "demo-2/report.html" and done["validation_loss"] < 3.2 and len(done["text"]) > 100
    assert (tmp_path / "demo-2/packed/packed.safetensors").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train__step": 3}, "'train.step'. Did you mean 'train.steps'"),
        ({"trian__steps": 3}, "Did you mean 'train'"),
        ({"optimizer__name": "moun"}, "Did you mean 'muon'"),
        ({"optimizer__amsgrad": True}, "unknown key 'optimizer.amsgrad'"),
        ({"optimizer__lr": -1}, "optimizer.lr: -1 is outside"),
        ({"optimizer__embedding_scale": 2, "model__tied": True}, "'optimizer.embedding_scale' would have no effect"),
        ({"optimizer__decay_vectors": True}, "optimizer.adam_weight_decay is 0"),
        ({"train__batch": 2.5}, "train.batch: '2.5' is not a whole number"),
        ({"train__steps": 0}, "no budget"),
        ({"train__dtype": "float16"}, "Did you mean 'bfloat16'"),
        ({"train__drop": 0.5}, "'train.drop' would have no effect"),
        ({"train__schedule": "steps", "train__milestones": [30]}, "as shares of the run"),
        ({"model__from": "."}, "model.from sets the shape"),
        ({"model__heads": 3}, "model.width is 32"),
        ({"model__width": 1 << 20}, "GB to train"),
        ({"train__batch": 10**7, "train__micro_batch": 10**7}, "GB are free. Lower train.micro_batch to"),
        ({"model__context": 1 << 22, "model__layers": 1000}, "GB are free. Lower model.context or task.window"),
        ({"task__kind": "speech"}, "task.kind"),
        ({"task__window": 33}, "context of 32"),
        ({"task__text": "absent.txt"}, "there is no file"),
        ({"task__text": None}, "task.text names no file"),
        ({"task__text": "short.txt"}, "too little text"),
        ({"task__text_field": "body"}, "'task.text_field' would have no effect"),
        ({"task__text": "wide.bin", "task__tokenizer": "byte"}, "token number 1 is 300"),
        ({"task__text": "cut.bin"}, "cut short"),
        ({"task__text": "long.bin"}, "32- or 64-bit"),
    ],
)
def test_bad_input_is_refused_by_name_and_leaves_nothing(tmp_path, text, changes, words):
    (tmp_path / "short.txt").write_text("ab")
    shard(tmp_path / "wide.bin", [1, 300] * 50 + [2] * 900)
    os.truncate(shard(tmp_path / "cut.bin", range(100), (20240520, 1)), 1100)
    np.arange(1000).tofile(tmp_path / "long.bin")
    with pytest.raises(ValueError, match=re.escape(words)):
        palmette.train(config_file(tmp_path, text, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_config_is_read_as_people_save_it_and_its_faults_have_a_line(tmp_path, text):
    path = config_file(tmp_path, text)
    path.write_bytes(path.read_text().replace("train.", "Train.").replace("\n", "\r\n").encode("utf-16"))
    assert result("train", path, "-o", tmp_path / "run", "--set", "train.steps=1e1")["step"] == 10
    faults = [("[train]\nsteps = = 3", "run.toml, line 2"), ("\u00e9 = 1", "line 1"), ("[!", "line 1")]
    for contents, words in [*faults, ("a." * 50_000 + "b = 1", "dots")]:
        path.write_text(contents, encoding="utf-8")
        assert words in refusal("train", path, "-o", tmp_path / "other")


@pytest.mark.parametrize("name", ["lbfgs", "ml-adagb2"])
def test_solvers_train_a_language_model(name, text, tmp_path):
    changes = {"optimizer__pre": 1, "optimizer__post": 0} if name != "lbfgs" else {}
    done = train(tmp_path / "run", text, optimizer__name=name, train__steps=10, **changes)
    assert done["validation_loss"] < metrics(tmp_path / "run", "loss")[0][1] - 0.3
