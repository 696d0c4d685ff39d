"""The verbs that read a language model, on the simulated device: the CPU's results, and what they move."""

import os
import subprocess
import time

import palmette
import pytest
import torch
from devices import DEVICE, TWINS, counted
from support import questions, random_model, refusal, result, run, save, tensors, write_lines

PRUNERS = [method["name"] for method in palmette.methods() if method["family"] in ("prune", "refine")]


def weight_bytes(folder):
    return sum(x.nbytes for x in tensors(folder).values())


def pruned_alike(folder, model, data, *flags, env=TWINS):
    words = (
        ["prune", model, *data, "--set", "recover.float32=true"] if "--recover" in flags else ["prune", model, *data]
    )
    expected = result(*words, *flags, "-o", folder / "cpu")
    found, counts = counted(*words, *flags, "-o", folder / "device", env=env)
    assert found["sparsity"] == expected["sparsity"]
    assert found["dense_perplexity"] == pytest.approx(expected["dense_perplexity"], rel=1e-5)
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=0.01)
    return counts


@pytest.mark.parametrize("method", PRUNERS)
def test_a_pruning_method_gives_the_cpus_model(method, trained, data, tmp_path):
    own = {"obs": ["--pattern", "channels"], "sparsegpt": ["--pattern", "2:4"]}.get(method, [])
    kernels = method in ("sparsegpt", "sparseswaps", "magnitude")
    pruned_alike(tmp_path, trained, data, "--method", method, "--no-recover", *own, env={} if kernels else TWINS)


@pytest.mark.parametrize(
    "flags", [["--bits", 12], ["--type", "P8", "--method", "gptq"], ["--type", "P3", "--method", "nearest"]], ids=str
)
def test_compress_gives_the_cpus_model_and_it_generates(flags, trained, data, tmp_path):
    """Error feedback carries one value that is rounded the other way into all later ones, so one run's KL scatters."""
    trials, seeds = (["--set", "feedback.trials=4"], range(3)) if "--bits" in flags else ([], range(1))
    runs = []
    for seed in seeds:
        words = ["compress", trained, *data, *trials, *flags, "--seed", seed]
        expected = result(*words, "-o", tmp_path / f"cpu{seed}")
        found = counted(*words, "-o", tmp_path / f"device{seed}", env=TWINS)[0]
        assert found["bytes"] == pytest.approx(expected["bytes"], rel=0.02)
        assert [layer["type"] for layer in found["layers"]] == [layer["type"] for layer in expected["layers"]]
        runs.append((found["kl"], expected["kl"]))
    on_device, on_cpu = map(sum, zip(*runs, strict=True))
    assert on_device == pytest.approx(on_cpu, rel=0.5)
    words = ["generate", tmp_path / "cpu0", "--prompt", "The pear", "--tokens", 1]
    assert counted(*words, env=TWINS)[0]["ids"] == result(*words)["ids"]


def test_recovery_and_allocation(trained, data, tmp_path):
    pruned_alike(tmp_path, trained, data, "--method", "wanda", "--recover", "--allocation", "owl")


def test_recovery_multiplies_in_bfloat16_by_default(trained, data, tmp_path):
    words = ["prune", trained, *data, "--method", "wanda", "--sparsity", 0.7]
    plain = counted(*words, "--no-recover", "-o", tmp_path / "plain", env=TWINS)[0]
    recovered = counted(*words, "--recover", "-o", tmp_path / "recovered", env=TWINS)[0]
    assert recovered["recovery_dtype"] == "bfloat16" and recovered["perplexity"] < plain["perplexity"]


def test_prune_uploads_each_weight_once_for_each_pass(trained, tmp_path):
    """The passes write the calibration text, prune, and score the dense and the pruned model."""
    flags = ["--method", "wanda", "--no-recover", "--window", 32, "--samples", 16, "--held-out", 2, "--memory", 0.0001]
    counts = counted("prune", trained, *flags, "-o", tmp_path / "out", env=TWINS)[1]
    embedded = (18 + 2 * 2) * 32 * 32 * 4
    assert counts["uploaded"] <= 4 * weight_bytes(trained) + embedded + 20_000


def test_prune_goes_through_files_where_the_streams_have_no_room(trained, data, tmp_path):
    roomy = pruned_alike(tmp_path, trained, data, "--method", "wanda", "--no-recover")
    small = TWINS | {"PALMETTE_SIMULATED_MEMORY": "640000"}
    words = ["prune", trained, *data, "--method", "wanda", "--no-recover", "-o", tmp_path / "tight"]
    assert counted(*words, env=small)[1]["uploaded"] > roomy["uploaded"]
    assert all(x.equal(tensors(tmp_path / "tight")[name]) for name, x in tensors(tmp_path / "device").items())


@pytest.mark.slow
def test_a_prune_that_is_killed_after_unsaved_blocks_goes_on_to_the_same_bits(trained, data, tmp_path):
    words = ["prune", trained, *data, "--method", "wanda", "--recover", "--device", DEVICE]
    dense, partial = (trained / "model.safetensors").read_bytes(), tmp_path / "out.partial"
    with subprocess.Popen(["palmette", *map(str, words), "-q", "-o", tmp_path / "out"], env=os.environ | TWINS) as job:
        while not (partial / "state.json").exists() or next(partial.rglob("model.safetensors")).read_bytes() == dense:
            assert job.poll() is None
            time.sleep(0.002)
        job.kill()
    assert "after 0 of 3 blocks" in run(*words, "-o", tmp_path / "out", env=TWINS).stderr
    result(*words, "-o", tmp_path / "whole", env=TWINS)
    assert all(x.equal(tensors(tmp_path / "out")[name]) for name, x in tensors(tmp_path / "whole").items())


def test_prune_waits_no_more_for_more_windows(trained, text, tmp_path):
    words = ["prune", trained, "--calibration", text, "--window", 32, "--held-out", 2, "--method", "wanda", "--recover"]
    few, many = (counted(*words, "--samples", n, "-o", tmp_path / str(n), env=TWINS)[1]["waits"] for n in (8, 16))
    assert few == many


def test_a_block_that_the_device_cannot_hold_is_refused_before_any_work(trained, data, tmp_path):
    words = ["prune", trained, *data, "-o", tmp_path / "out", "--device", DEVICE]
    assert "pruning a block" in refusal(*words, env={"PALMETTE_SIMULATED_MEMORY": "140000"})


def test_eval_uploads_each_weight_once(trained, text):
    words = ["eval", trained, "--text", text, "--window", 32, "--windows", 100]
    found, counts = counted(*words, env=TWINS)
    assert found["perplexity"] == pytest.approx(result(*words)["perplexity"], rel=1e-5)
    assert counts["uploaded"] <= weight_bytes(trained) + 100 * 31 * (32 * 4 + 8)


def test_eval_fits_its_batches_to_the_device(trained, text):
    words = ["eval", trained, "--text", text, "--window", 32, "--windows", 100]
    found = counted(*words, env=TWINS | {"PALMETTE_SIMULATED_MEMORY": "1000000"})[0]
    assert found["perplexity"] == pytest.approx(result(*words)["perplexity"], rel=1e-5)


def test_choices(trained, tmp_path):
    words = ["eval", trained, "--choices", write_lines(tmp_path / "questions.jsonl", questions(5))]
    found, expected = counted(*words)[0]["log_likelihoods"], result(*words)["log_likelihoods"]
    assert torch.allclose(torch.tensor(found), torch.tensor(expected), atol=1e-3)


def test_plan_measures_the_device(tmp_path, text):
    from training import config_file

    words = ["plan", config_file(tmp_path, text), "--ranks", 2]
    found, counts = counted(*words, env=TWINS)
    assert found.keys() == result(*words).keys() and counts["float32_products"] > 0


def ids_of(found):
    return [completion["ids"] for completion in found["completions"]]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("opt", {"word_embed_proj_dim": 16}),
        ("mistral", {"sliding_window": 5}),
        ("qwen3", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.7}),
        ("gpt_neox", {"rotary_pct": 0.5}),
        ("granitemoe", {"num_local_experts": 4, "logits_scaling": 2}),
    ],
)
def test_generate_writes_the_cpus_tokens(family, changes, tmp_path):
    model = save(random_model(family, **changes), tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("The pear\nA wall of old bricks, and\nFrost\n")
    words = ["generate", model, "--prompt-file", tmp_path / "prompts.txt", "--tokens", 9, "--batch", 2, "--ignore-eos"]
    assert ids_of(counted(*words)[0]) == ids_of(result(*words))


@pytest.mark.parametrize(
    "flags", [["--temperature", 0.7], ["--top-k", 5], ["--top-p", 0.6], ["--top-k", 9, "--top-p", 0.9]]
)
def test_sampling_draws_the_cpus_tokens(flags, trained):
    words = ["generate", trained, "--prompt", "The", "--tokens", 24, "--seed", 3, *flags]
    assert ids_of(counted(*words, env=TWINS)[0]) == ids_of(result(*words))


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
def test_a_token_is_one_replay_and_one_wait_and_sends_back_no_logits(weights, trained, data, tmp_path):
    result("prune", trained, *data, "--method", "wanda", "--no-recover", "--sparsity", 0.6, "-o", tmp_path / "pruned")
    palmette.pack_model(tmp_path / "pruned", tmp_path / "packed", weights=weights)
    words = ["generate", tmp_path / "packed", "--prompt", "The pear trains a wall. The old pear", "--ignore-eos"]
    (found, longer), shorter = counted(*words, "--tokens", 9), counted(*words, "--tokens", 5)[1]
    more = longer - shorter
    assert (more["waits"], more["replays"], more["downloaded"], more["uploaded"]) == (4, 4, 4 * 8, 4 * 16)
    assert more["launches"] <= 4 * 16
    same = 9 if weights == "float32" else 2  # The others multiply in bfloat16, and a near tie may go the other way.
    assert ids_of(found)[0][:same] == ids_of(result(*words, "--tokens", 9))[0][:same]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_block_takes_five_launches_for_a_token(family, tmp_path):
    def launches(blocks, tokens):
        model = save(random_model(family, num_hidden_layers=blocks), tmp_path / f"{blocks}-{tokens}")
        words = ["generate", model, "--prompt", "The pear", "--ignore-eos", "--tokens", tokens]
        return counted(*words, env={"PALMETTE_GRAPHS": "off"})[1]["launches"]

    assert (launches(2, 3) - launches(2, 2)) - (launches(1, 3) - launches(1, 2)) == 5


@pytest.mark.parametrize("weights", ["float32", "int8"])
def test_a_mixture_of_experts_chooses_on_the_device(weights, tmp_path):
    model = save(random_model("granitemoe", num_local_experts=4), tmp_path / "model")
    palmette.pack_model(model, tmp_path / "packed", weights=weights)
    words = ["generate", tmp_path / "packed", "--prompt", "The pear", "--ignore-eos"]
    (found, longer), shorter = counted(*words, "--tokens", 9), counted(*words, "--tokens", 5)[1]
    more = longer - shorter
    assert (more["waits"], more["replays"], more["downloaded"]) == (4, 4, 4 * 8)
    same = 9 if weights == "float32" else 2
    assert ids_of(found)[0][:same] == ids_of(result(*words, "--tokens", 9))[0][:same]


def test_a_model_that_does_not_fit_is_uploaded_again_and_says_so(trained):
    words = ["generate", trained, "--prompt", "The", "--tokens", 5]
    done = run(*words, "--device", DEVICE, env=TWINS | {"PALMETTE_SIMULATED_MEMORY": str(weight_bytes(trained))})
    assert done.stdout == run(*words).stdout and "does not fit" in done.stderr


@pytest.mark.parametrize("share", [0.3, 0.4, 0.7, 1.3, 1.6])
def test_generate_takes_no_more_memory_than_there_is(share, tmp_path):
    model = save(random_model("llama", hidden_size=128, num_hidden_layers=8), tmp_path / "model")
    (prompts := tmp_path / "prompts.txt").write_text(
        "".join(f"{i} pears train a wall, then rest.\n" for i in range(24))
    )
    words = ["generate", model, "--prompt-file", prompts, "--tokens", 2]
    tight = TWINS | {"PALMETTE_SIMULATED_MEMORY": str(round(share * weight_bytes(model)))}
    assert ids_of(counted(*words, env=tight)[0]) == ids_of(result(*words))
    assert "one block at a time" in refusal(*words, "--device", DEVICE, env={"PALMETTE_SIMULATED_MEMORY": "100000"})


@pytest.mark.parametrize("kind", ["P2", "P5", "M3"])
def test_codes_stay_packed_on_the_device(kind, data, tmp_path):
    model = save(random_model("llama", hidden_size=128, intermediate_size=264), tmp_path / "model")
    result("compress", model, "-o", tmp_path / "out", "--type", kind, "--method", "nearest", *data)
    words = ["generate", tmp_path / "out", "--prompt", "The pear trains a wall. The old pear", "--ignore-eos"]
    (found, longer), shorter = counted(*words, "--tokens", 9), counted(*words, "--tokens", 5)[1]
    assert ((longer - shorter)["waits"], (longer - shorter)["replays"]) == (4, 4)
    assert ids_of(found)[0][:1] == ids_of(result(*words, "--tokens", 1))[0]
    result("unpack", tmp_path / "out", "-o", tmp_path / "plain")
    dense = counted("generate", tmp_path / "plain", *words[2:], "--tokens", 9)[1]
    blocks = sum(x.nbytes for name, x in tensors(tmp_path / "plain").items() if name.endswith("_proj.weight"))
    assert dense["uploaded"] - longer["uploaded"] > blocks / 2
