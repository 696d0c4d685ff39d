"""`palmette plan`, against published figures, closed forms, brute force and real runs."""

import itertools
import json
import tomllib

import palmette
import pytest
from support import ROOT, hub_model, refusal, result, run
from training import config_file, parallel

CLUSTERS = ROOT / "examples/clusters"
GPT3 = {"task.window": 2048, "train.batch": 1536, "train.tokens": 300e9, "optimizer.name": "adamw"}


def gpt(folder, layers, width, vocabulary=51200):
    folder.mkdir()
    shape = {"n_layer": layers, "n_embd": width, "n_head": max(4, width // 128), "vocab_size": vocabulary}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_positions": 2048} | shape))
    return folder


def cluster(folder, links=None, **kinds):
    sections = {f"devices.{name}": keys for name, keys in kinds.items()} | ({"links": links} if links else {})
    path = folder / "cluster.toml"
    path.write_text(
        "".join(f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()) for name, keys in sections.items())
    )
    return path


@pytest.mark.parametrize(("shard", "published"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_zeros_figures(shard, published):
    [plan] = result("plan", "--parameters", "7.5e9", "--ranks", 64, "--shard", shard)["plans"]
    assert round(plan["state_bytes_per_rank"] / 1e9, 1) == published
    assert plan["fits"] == (shard > 0)
    assert plan["replica_bytes"] == pytest.approx((3 if shard == 3 else 2) * 15e9 * 63 / 64)


@pytest.mark.filterwarnings("ignore:nothing fits")
@pytest.mark.parametrize(("layers", "width", "published"), [(24, 2304, 1.652), (96, 12288, 174.6), (128, 25600, 1008)])
def test_megatrons_parameter_counts(tmp_path, layers, width, published):
    found = palmette.plan(gpt(tmp_path / "gpt", layers, width), cluster=CLUSTERS / "a100.toml", ranks=8)
    assert found["parameters"] == pytest.approx(published * 1e9, rel=3e-4)


def test_gpt3_takes_34_days_of_computing():
    settings = GPT3 | {"train.recompute": True, "parallel.stages": 16, "parallel.tensor": 8}
    found = palmette.plan(ROOT / "examples/gpt3", cluster=CLUSTERS / "a100.toml", settings=settings, precision="mixed")
    assert 33.5 < found["compute_days"] < 35.5 < found["plans"][0]["days"] < 45


def test_the_bubble_has_its_closed_form_on_free_links(tmp_path):
    devices = {"count": 4, "per_node": 4, "memory_gb": 1e3, "tflops": 1, "memory_gb_per_s": 1e9, "node_gbit": 1e9}
    settings = {"parallel.stages": 4, "parallel.schedule": "1f1b", "train.micro_batch": 1, "optimizer.name": "adamw"}
    model, free = gpt(tmp_path / "gpt", 8, 1024, vocabulary=2), cluster(tmp_path, a=devices | {"node_us": 0})
    for count in (8, 500):
        [plan] = palmette.plan(model, cluster=free, settings=settings | {"train.batch": count})["plans"]
        assert plan["bubble"] == pytest.approx(3 / (count + 3), rel=0.03) and plan["cuts"] == [5, 9, 13]


def test_only_the_pipeline_crosses_the_slow_link_and_the_faster_site_gets_more(tmp_path):
    settings = GPT3 | {"train.batch": 256}
    plans = palmette.plan(gpt(tmp_path / "gpt", 48, 4096), cluster=CLUSTERS / "two-sites.toml", settings=settings)[
        "plans"
    ]
    best = plans[0]
    assert best["stages"] % 2 == 0 and best["tensor"] <= 8
    sizes = [b - a for a, b in itertools.pairwise([0, *best["cuts"], 98])]
    east = sum(size for stage, size in enumerate(sizes) if stage % best["stages"] < best["stages"] // 2)
    assert east == pytest.approx(98 * 2 / 3, abs=4)
    assert all(plan["step_seconds"] > 1.5 * best["step_seconds"] for plan in plans if plan["stages"] == 1)


def test_nothing_fits_and_that_much_more_memory_is_enough(tmp_path):
    model = gpt(tmp_path / "gpt", 24, 2304)
    devices = {"count": 2, "per_node": 2, "memory_gb": 8, "tflops": 10}
    done = run("plan", model, "--cluster", cluster(tmp_path, a=devices), "-o", tmp_path / "plan", "--json")
    plans = json.loads(done.stdout)["plans"]
    assert "nothing fits" in done.stderr and not any(plan["fits"] for plan in plans)
    assert [path.name for path in (tmp_path / "plan").iterdir()] == ["plan.html"]
    enough = cluster(tmp_path, a=devices | {"memory_gb": 8.001 + plans[0]["excess_bytes"] / 1e9})
    best = result("plan", model, "--cluster", enough, "-o", tmp_path / "plan", "--force")["plans"][0]
    assert best["fits"] and best["recomputed_layers"] > 0
    assert tomllib.loads((tmp_path / "plan/plan.toml").read_text())["train"]["memory"] > 8


def test_a_small_device_gets_fewer_layers_than_its_speed_would_give_it(tmp_path):
    device = {"count": 1, "tflops": 10}
    devices = cluster(tmp_path, {"between_gbit": 100}, a=device | {"memory_gb": 80}, b=device | {"memory_gb": 8})
    best = result("plan", gpt(tmp_path / "gpt", 24, 2304), "--cluster", devices)["plans"][0]
    assert best["fits"] and best["stages"] == 2 and 38 <= best["cuts"][0] < 49


@pytest.mark.parametrize(
    ("ranks", "pins", "stages"),
    [(3, {"parallel.schedule": "1f1b", "parallel.tensor": 1}, 3), (4, {"parallel.cuts": [5]}, 2)],
)
def test_the_stages_follow_from_the_other_pins(ranks, pins, stages):
    assert {plan["stages"] for plan in palmette.plan(parameters=1e9, ranks=ranks, settings=pins)["plans"]} == {stages}


@pytest.mark.parametrize(
    "pins",
    [
        {},
        parallel(schedule="1f1b") | {"model__tied": True},
        parallel(tensor=2),
        parallel(stages=1, tensor=1, shard=3),
        parallel("mt-dao", stages=1, tensor=1, period=5, first_moment_period=5, second_moment_period=10),
    ],
)
def test_train_takes_the_plan_and_holds_and_sends_what_it_says(tmp_path, text, pins):
    (tmp_path / 'a "b"').symlink_to(text)
    shape = {"model__width": 128, "model__layers": 4, "train__steps": 20, "optimizer__name": "adamw"}
    config = config_file(tmp_path, 'a "b"', **shape | pins, task__validation_tokens=2)
    devices = cluster(tmp_path, a={"count": 2, "per_node": 2, "memory_gb": 8, "tflops": 0.05})
    planned = result("plan", config, "-o", tmp_path / "plan", *(["--cluster", devices] if pins else ["--ranks", 2]))
    best, done = planned["plans"][0], result("train", planned["config"], "-o", tmp_path / "run", "--ranks", 2)

    def most(name):
        return max(done["metrics"][f"rank{rank}.{name}"] for rank in (0, 1))

    assert done["parameters"] == planned["parameters"]
    assert most("bytes_sent") / 20 == pytest.approx(
        sum(best[f"{k}_bytes"] for k in ("tensor", "pipeline", "replica")), rel=0.12
    )
    if pins.get("parallel__method") != "mt-dao":  # The planner counts a policy's own copies as buffers.
        assert most("state_bytes") == pytest.approx(best["state_bytes_per_rank"], rel=0.15)


def test_the_inference_front_is_that_of_brute_force(tmp_path):
    width, window, layers, speeds, rate, delay = 256, 128, 8, [1e9, 4e9, 2e9], 1e7, 1e-3
    kinds = {f"d{i}": {"memory_gb": 1 if i != 1 else 0.008, "tflops": speed / 1e12} for i, speed in enumerate(speeds)}
    devices = cluster(tmp_path, {"between_gbit": 8e-9 * rate, "between_us": 1e6 * delay}, **kinds)
    front = palmette.plan(
        gpt(tmp_path / "gpt", 3, width, 100), cluster=devices, inference=True, settings={"task.window": window}
    )["front"]
    attention, mlp, stream = 4 * width**2 + 6 * width, 8 * width**2 + 7 * width, 4 * window * width
    weights = [2148 * width, *[attention, mlp] * 3, 102 * width]
    flops = [0, *[2 * attention + 2 * window * width, 2 * mlp] * 3, 204 * width]
    points = []
    for first, count in itertools.product(range(3), range(1, 4)):
        for cuts in itertools.combinations(range(1, layers), count - 1) if first + count <= 3 else []:
            stages = list(enumerate(itertools.pairwise([0, *cuts, layers]), first))
            times = [window * sum(flops[a:b]) / speeds[d] for d, (a, b) in stages]
            if all(4 * (sum(weights[a:b]) + stream) <= 1e9 * kinds[f"d{d}"]["memory_gb"] for d, (a, b) in stages):
                points.append(
                    (sum(times) + len(cuts) * (delay + stream / rate), max(times + [stream / rate] * len(cuts)))
                )
    points = {(round(a, 9), round(b, 9)) for a, b in points}
    best = sorted(p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points))
    assert len(best) > 1
    assert [x for cut in front for x in (cut["latency_seconds"], window / cut["tokens_per_second"])] == pytest.approx(
        [x for p in best for x in p]
    )


@pytest.mark.slow
def test_a_hub_model_needs_only_its_config():
    hub_model("distilbert/distilgpt2")
    assert (
        result("plan", "distilbert/distilgpt2", "--cluster", CLUSTERS / "a100.toml", "--ranks", 4)["parameters"]
        == 81912576
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], "a config, a model or --parameters"),
        (["--parameters", "nan"], "outside"),
        (["--parameters", 1e9, "--ranks", 0], "--ranks must be"),
        (["--parameters", 1e9, "--shard", 4], "outside [0, 3]"),
        (["--parameters", 1e9, "--precision", "mixd"], "Did you mean 'mixed'"),
        (["--parameters", 1e9, "--set", "model.width=8"], "would have no effect"),
        (["--parameters", 1e9, "--set", "task.widow=8"], "Did you mean 'task.window'"),
        (["--parameters", 1e9, "--ranks", 6, "--set", "parallel.stages=4"], "nearest that fit"),
        (["--parameters", 1e9, "--ranks", 6, "--set", "parallel.method=fedbuff"], "every-step and rounds"),
        (["--parameters", 1e9, "--cluster", CLUSTERS / "a100.toml", "--ranks", 2000], "has 1024 devices"),
        (["missing.toml"], "missing.toml"),
    ],
)
def test_bad_requests_are_refused(words, expected):
    assert expected in refusal("plan", *words)


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ({}, "sections such as [devices.gpu]"),
        ({"a": {"count": 1}}, "needs memory_gb"),
        ({"a": {"memory_gb": 1, "tflop": 1}}, "Did you mean 'devices.a.tflops'"),
        ({"a": {"memory_gb": 1, "count": 2}}, "needs network_gbit"),
        ({"a": {"memory_gb": 1}, "b": {"memory_gb": 1}}, "links.between_gbit"),
    ],
)
def test_bad_clusters_are_refused(tmp_path, kinds, expected):
    words = refusal("plan", "--parameters", 1e9, "--cluster", cluster(tmp_path, **kinds))
    assert expected in words and "cluster.toml" in words
