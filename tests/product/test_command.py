"""Each verb as a new process, since most other tests fork the command from a loaded copy."""

import json
import re
import shutil
import subprocess

import palmette
import pytest
from support import ROOT, refusal, run

FIXTURES = ROOT / "tests" / "fixtures"
# A short use of each verb, in the folder of the fixture `inputs`.
USES = {
    "cache": "trace.txt --size 2",
    "chat": "model --template chatml --tokens 2",
    "check": "--quick",
    "compress": "model -o out --type P4 --window 16 --samples 2 --held-out 1",
    "demo": "--steps 1",
    "eval": "model --text text.txt --window 16 --windows 2",
    "generate": "model --prompt The --tokens 4",
    "methods": "alps",
    "mts": "costs.csv",
    "pack": "model -o out",
    "plan": "--parameters 1e9 --ranks 2",
    "predict": "pde --grid 3 -o out.csv",
    "prune": "model -o out --method magnitude --window 16 --samples 2 --held-out 1",
    "report": "run -o out.html",
    "tasks": "regress",
    "train": "examples/spirals.toml -o out --set train.steps=2",
    "tune": "--seconds 1",
    "unpack": "packed -o out",
}


@pytest.fixture
def inputs(tmp_path, text):
    for name, source in {"model": "prune-v1/model", "pde": "flat-v1/pde", "run": "run-v1/run"}.items():
        shutil.copytree(FIXTURES / source, tmp_path / name)
    palmette.pack_model(tmp_path / "model", tmp_path / "packed")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "text.txt").symlink_to(text)
    (tmp_path / "trace.txt").write_text("1\n2\n3\n1\n")
    (tmp_path / "costs.csv").write_text("awake,asleep\n1,9\n1,0\n")
    return tmp_path


def test_every_verb_has_a_use_here():
    listed = run("--help").stdout.lower().partition("commands:")[2]
    assert set(re.findall(r"^  ([a-z-]+)\s", listed, re.MULTILINE)) == {*USES, "serve"}  # That never ends.


@pytest.mark.parametrize("verb", USES)
def test_a_new_process_prints_one_object_and_ends_cleanly(verb, inputs):
    own_cache = {"PALMETTE_CACHE": str(inputs / "cache"), "PALMETTE_TUNING": ""}
    done = run(verb, *USES[verb].split(), "--json", cwd=inputs, env=own_cache, input="")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)


@pytest.mark.parametrize(
    ("words", "status"),
    [("generate model --prompt café --tokens 4 --quiet", 0), ("eval model --text nowhere.txt", 2), ("prun", 2)],
)
def test_a_forked_command_is_like_a_new_one(words, status, inputs):
    forked, new = (run(*words.split(), cwd=inputs, new_process=new) for new in (False, True))
    assert (forked.returncode, forked.stdout, forked.stderr) == (status, new.stdout, new.stderr)
    assert new.returncode == status


def test_unknown_verbs_and_methods():
    assert "Did you mean 'prune'" in refusal("prun")
    assert "name a command" in refusal()
    assert "Did you mean 'alps'" in refusal("methods", "alp")


@pytest.mark.parametrize(
    ("method", "key"),
    [("ddp", "parallel.shard"), ("1f1b", "parallel.stages"), ("mfac-prune", "sparse.damp"), ("alps", "alps.rho")],
)
def test_a_method_lists_its_options_by_the_keys_that_set_takes(method, key):
    assert f"\n{key} " in run("methods", method).stdout


def test_a_task_lists_no_key_that_it_refuses():
    lm, pde = (run("tasks", kind).stdout for kind in ("lm", "pde"))
    assert "train.recompute" in lm and "train.batch" in lm and "train.tolerance" not in lm
    assert "train.recompute" not in pde and "train.batch" not in pde and "train.tolerance" in pde


def test_run_says_what_to_install(tmp_path):
    for tool in ("bash", "dirname", "cat", "sed", "sha256sum", "cut", "head"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    done = subprocess.run(
        [ROOT / "run", "methods"], env={"PATH": tmp_path, "HOME": tmp_path}, capture_output=True, text=True
    )
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "install micromamba" in done.stderr
