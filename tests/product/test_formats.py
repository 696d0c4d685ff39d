"""What a release wrote must open in every later one."""

import hashlib
import json
import os
import shutil

import palmette
import pytest
from support import ROOT, result

FIXTURE = ROOT / "tests" / "fixtures" / "prune-v1"
PACKED = ROOT / "tests" / "fixtures" / "packed-v1"
FLAT = ROOT / "tests" / "fixtures" / "flat-v1"


def test_a_version_1_work_folder_resumes_to_a_record_with_the_version_1_fields(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    os.utime(folder / "model" / "model.safetensors", (10**9, 10**9))  # The run's identity includes this time.
    record = result("prune", "model", "-o", "out", "--window", 16, "--samples", 4, "--held-out", 1, cwd=folder)
    state = json.loads((FIXTURE / "out.partial" / "state.json").read_text())["state"]
    assert state["blocks_done"] == 1
    assert record["layers"][: len(state["layers"])] == state["layers"]  # With their times: they were not done again.
    expected = json.loads((FIXTURE / "palmette.json").read_text())
    assert record["perplexity"] == pytest.approx(expected["perplexity"], rel=0.02)
    assert record.keys() >= expected.keys() and record["layers"][-1].keys() >= expected["layers"][-1].keys()


@pytest.mark.parametrize("kind", ["exact", "int8"])
def test_a_version_1_packed_model_generates_and_unpacks_as_it_did(kind, tmp_path):
    folder = shutil.copytree(FIXTURE / "model", tmp_path / "in", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copyfile(PACKED / f"{kind}.safetensors", folder / "packed.safetensors")
    expected = json.loads((PACKED / "expected.json").read_text())[kind]
    assert result("generate", folder, "--prompt", "The", "--tokens", 8)["ids"] == expected["ids"]
    result("unpack", folder, "-o", tmp_path / "out")
    assert hashlib.sha256((tmp_path / "out" / "model.safetensors").read_bytes()).hexdigest() == expected["sha256"]


@pytest.mark.parametrize("kind", ["pde", "operator", "grid", "classify"])
def test_a_version_1_model_predicts_as_it_did(kind):
    expected = json.loads((FLAT / "expected.json").read_text())[kind]
    found = palmette.predict(FLAT / kind, **expected["query"])
    assert list(found) == list(expected["answer"])
    for name, values in expected["answer"].items():
        assert found[name] == values if name == "label" else found[name].tolist() == pytest.approx(values, rel=1e-9)


def test_a_version_1_checkpoint_of_a_solver_resumes(tmp_path):
    run = shutil.copytree(FLAT / "pde", tmp_path / "run")
    assert palmette.train(None, run, resume=True)["step"] == 4
    assert palmette.predict(run, [0.3])["u"] == pytest.approx(palmette.predict(FLAT / "pde", [0.3])["u"], rel=1e-6)


def test_a_version_1_sparse_checkpoint_resumes_from_its_kept_weights(tmp_path):
    fixture = ROOT / "tests" / "fixtures" / "sparse-v1"
    expected = json.loads((fixture / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    done = palmette.train(fixture / "run.toml", shutil.copytree(fixture / "run", tmp_path / "run"), resume=True)
    assert done["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-4)
    assert done["metrics"]["sparsity"] == expected["sparsity"]
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])["time"] < expected["time"]


def test_a_version_1_vlm_run_resumes_from_its_cache_and_keeps_its_template_and_answers(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "vlm-v1", tmp_path / "copy")
    assert "data:image/png" in palmette.write_report(folder / "run").read_text()
    expected = json.loads((folder / "run" / "run.json").read_text())["result"]
    done = palmette.train(folder / "run.toml", folder / "run", resume=True)
    assert done["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-4)
    assert done["metrics"]["images_cached"] == 1 and len(list(folder.glob("cache/*/*"))) == 2


def test_a_run_of_low_rank_adam_that_records_no_side_goes_on_as_it_began(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/left-side-v1", tmp_path / "run")
    config = shutil.move(folder / "run.toml", tmp_path)
    done = palmette.train(config, folder, resume=True)
    assert done["step"] == 6 and done["validation_loss"] == pytest.approx(4.425334158937691, rel=1e-9)
