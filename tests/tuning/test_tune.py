"""`palmette tune`, and what jobs make of its file. Nothing here depends on what was faster."""

import base64
import hashlib
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import MPIRUN, ROOT, refusal, result, run
from training import config_file, distance, rewound, same_bits

FIXTURE = ROOT / "tests" / "fixtures" / "tuning-v1.json"


def using(path):
    return {"env": {"PALMETTE_TUNING": str(path)}}


def floats(text):
    return np.frombuffer(base64.b64decode(text), np.float32).copy()


def as_text(values):
    return base64.b64encode(values.tobytes()).decode()


def signed(path, model):
    body = {key: value for key, value in model.items() if key != "sha256"}
    digest = hashlib.sha256((json.dumps(body, indent=2, sort_keys=True) + "\n").encode()).hexdigest()
    path.write_text(json.dumps(body | {"sha256": digest}))
    return path


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return result("tune", "--seconds", 1, env={"PALMETTE_TUNING": "", "PALMETTE_CACHE": str(cache)}), cache


def preferring(path, processor, **wanted):
    """The version 1 model, for this processor and with one choice far ahead at each of these sites."""
    model = json.loads(FIXTURE.read_text()) | {"processor": processor, "threads": 4096}
    for name, site in model["sites"].items():
        site["margins"] = as_text(np.full(len(site["choices"]), 0.5 if name in wanted else 1000, np.float32))
        if name in wanted:
            out = floats(site["out"]).reshape(6, -1, len(site["choices"]))
            out[:, -1, site["choices"].index(wanted[name])] -= 5
            site["out"] = as_text(out)
    return signed(path, model)


@pytest.fixture
def unusual(tuned, tmp_path):
    wanted = {"training": "torch", "scoring": "strassen", "masked": "sparse", "product": "dense on one thread"}
    return preferring(tmp_path / "tuning.json", tuned[0]["processor"], **wanted)


def test_it_stores_what_it_reports_and_jobs_find_it(tuned, text, tmp_path):
    report, cache = tuned
    (file,) = cache.iterdir()
    stored = json.loads(file.read_text())
    assert report["file"] == str(file) and len(report["sites"]) == 5
    for site in report["sites"]:
        gains = [change["speedup"] for change in site["changes"]]
        assert site["measured"] >= 8 and site["checked"] >= max(8, len(gains) + site["vetoed"])
        assert site["speedup"] == pytest.approx(np.prod(gains) ** (1 / site["checked"]))
        assert (
            site["used"] == (floats(stored["sites"][site["name"]]["margins"]).min() < 1000) == (site["speedup"] > 1.005)
        )
    found = {"PALMETTE_TUNING": "", "PALMETTE_CACHE": str(cache)}
    result("train", config_file(tmp_path, text), "-o", tmp_path / "run", env=found)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["tuning"] == stored


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_resumes_with_the_choices_that_it_began_with(unusual, text, tmp_path, ranks):
    """Over shorter sums, MKL on an Intel processor gives the same bits as the usual kernel."""
    command = ["train", config_file(tmp_path, text, train__checkpoint_every=10, model__width=256), "--ranks", ranks]
    for name, first, then in (("tuned", unusual, "off"), ("plain", "off", unusual)):
        result(*command, "-o", tmp_path / name, **using(first))
        result(*command, "-o", rewound(tmp_path / name, tmp_path / f"{name}-again"), "--resume", **using(then))
        assert same_bits(tmp_path / name, tmp_path / f"{name}-again")
    assert 0 < distance(tmp_path / "tuned", tmp_path / "plain") < 0.05


@pytest.mark.slow
def test_all_ranks_take_the_first_ones_model(unusual, text, tmp_path):
    command = ["train", config_file(tmp_path, text, model__width=128), "--threads", "1", "-o"]
    result(*command, tmp_path / "alike", "--ranks", 2, **using(unusual))
    first, second = (
        ["-n", "1", "env", f"PALMETTE_TUNING={m}", "palmette", *command, "mixed"] for m in (unusual, "off")
    )
    subprocess.run([*MPIRUN, *first, ":", *second], check=True, cwd=tmp_path, timeout=120)
    assert same_bits(tmp_path / "alike", tmp_path / "mixed")


def test_every_decoding_kernel_writes_the_same(tuned, trained, tmp_path):
    command = ["generate", trained, "--prompt", "The pear", "--tokens", 20]
    for choice in ("dense", "fused on one thread"):
        model = preferring(tmp_path / "tuning.json", tuned[0]["processor"], decoding=choice)
        assert result(*command, **using(model))["ids"] == result(*command)["ids"]


@pytest.mark.slow
def test_a_stopped_pruning_goes_on_with_the_choices_that_it_began_with(unusual, trained, tmp_path, data, monkeypatch):
    command = ["prune", trained, "--set", "recover.epochs=25", *data]
    out, state = tmp_path / "out", tmp_path / "out.partial" / "state.json"
    record = result(*command, "-o", tmp_path / "unbroken", **using(unusual))
    assert record["tuning_sha256"] == json.loads(unusual.read_text())["sha256"]
    monkeypatch.setenv("PALMETTE_TUNING", str(unusual))
    with subprocess.Popen(["palmette", *map(str, command), "-o", out], stderr=subprocess.DEVNULL) as process:
        while not (state.exists() and json.loads(state.read_text())["state"]["blocks_done"]):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    unusual.unlink()
    result(*command, "-o", out)
    assert result(*command, "-o", tmp_path / "plain")["perplexity"] == pytest.approx(record["perplexity"], rel=0.01)
    assert same_bits(out, tmp_path / "unbroken") and not same_bits(out, tmp_path / "plain")


def test_a_model_that_cannot_be_trusted_is_left_aside(unusual, trained, text, tmp_path):
    def scored(path):
        done = run("eval", trained, "--text", text, "--json", **using(path))
        return json.loads(done.stdout)["perplexity"], done.stderr

    plain, chosen, model = scored("off")[0], scored(unusual)[0], json.loads(unusual.read_text())
    assert plain != chosen == pytest.approx(plain, rel=1e-4)
    assert scored(tmp_path / "none.json") == (plain, scored("off")[1])
    (tmp_path / "cut").write_text(unusual.read_text()[:999])
    (tmp_path / "edited").write_text(json.dumps(model | {"threads": 64}))
    signed(tmp_path / "foreign", model | {"processor": "another"})
    signed(tmp_path / "newer", model | {"format_version": 2})
    for name, reason in {"cut": "JSON", "edited": "checksum", "foreign": "processor", "newer": "version"}.items():
        perplexity, warning = scored(tmp_path / name)
        assert perplexity == plain and reason in warning and "palmette tune" in warning


@pytest.mark.slow
def test_a_users_own_layers_follow_the_model(tuned, tmp_path):
    script = """
import palmette, sys, torch
torch.manual_seed(0)
x, weight = torch.randn(64, 999), torch.randn(64, 999)
print(palmette._core.dense_linear(x, weight, torch.zeros(64)).equal(x @ weight.T))
try:
    palmette.tune(seconds=0)
except ValueError as error:
    print(error)
"""
    model = preferring(tmp_path / "tuning.json", tuned[0]["processor"], training="torch")
    for path, by_torch in ((model, True), ("off", False)):
        printed = subprocess.check_output(["env", f"PALMETTE_TUNING={path}", sys.executable, "-c", script], text=True)
        assert printed.startswith(f"{by_torch}\n--seconds is 0")


def test_the_planner_times_layers_that_are_too_large_to_try_by_the_model(tuned, text, tmp_path):
    config = config_file(tmp_path, text, model__width=2048, train__batch=16, train__dtype="float32")

    def expected(hastened):
        """Of two models, one of which believes in products that are e^5 times as fast."""
        model = preferring(tmp_path / "tuning.json", tuned[0]["processor"], **hastened)
        return result("plan", config, "--ranks", 1, "--set", "optimizer.name=sgd", **using(model))["compute_days"]

    assert expected({"training": "torch"}) < expected({}) / 2


def test_it_overwrites_only_its_own_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "never replaced" in refusal("tune", "--force", **using(tmp_path / "notes"))
    assert "is off" in refusal("tune", **using("off"))
    assert "cannot create" in refusal("tune", **using(tmp_path / "notes" / "tuning.json"))
    assert (tmp_path / "notes").read_text() == "mine"
