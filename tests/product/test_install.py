import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from support import ROOT

from tools.check_install import build_example, output_of, use

COMPILER = ["-GNinja", "-DCMAKE_CXX_COMPILER=clang++"]
MINOR = ".".join(torch.__version__.split(".")[:2])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built as ./run builds, and beside its folder, so that the compiler's cache holds every object."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.rmtree(ROOT / "build-wheel", ignore_errors=True)
    defines = {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_COMPILE_WARNING_AS_ERROR": "ON",
        "CMAKE_LINKER_TYPE": "LLD",
        "pybind11_DIR": re.search("pybind11_DIR:PATH=(.*)", (ROOT / "build" / "CMakeCache.txt").read_text())[1],
    }
    settings = ["-Cbuild-dir=build-wheel", *(f"-Ccmake.define.{key}={value}" for key, value in defines.items())]
    output_of(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", folder, *settings, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    output_of(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder)
    output_of(
        folder / "bin" / "python", "-I", "-m", "pip", "install", "--no-index", "--ignore-installed", "--no-deps", wheel
    )
    return folder


def test_the_wheel_pins_torch_and_ships_types_but_no_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert f"Requires-Dist: torch=={MINOR}.*" in metadata
    assert {"palmette/py.typed", "palmette/_core.pyi"} <= set(names) and not any("libtorch" in name for name in names)


def test_the_wheel_gives_the_command_the_module_and_the_library(environment, tmp_path):
    use(environment, tmp_path, ranks=True)
    prefix = next(environment.glob("lib/python*/site-packages/palmette"))
    assert "kept 16" in build_example(prefix, tmp_path / "example", *COMPILER)


def test_another_torch_gets_the_remedy_from_both_doors(environment, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.99.0+cpu'")
    (tmp_path / "torch-2.99.0.dist-info").mkdir()
    (tmp_path / "torch-2.99.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.99.0\n")
    for words in (["python", "-c", "import palmette"], ["palmette", "methods"]):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run([environment / "bin" / words[0], *words[1:]], capture_output=True, text=True, env=env)
        assert done.returncode == 1 and f"built with torch {MINOR}, but torch 2.99.0" in done.stderr
        assert f"pip install 'torch=={MINOR}.*'" in done.stderr


def test_a_cmake_project_builds_against_what_cmake_installs(tmp_path):
    output_of("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "prefix")
    assert "sparseswaps" in output_of(tmp_path / "prefix" / "bin" / "palmette", "methods", env={})
    printed = build_example(tmp_path / "prefix", tmp_path / "example", *COMPILER)
    assert "kept 16" in printed and "there is no folder './nowhere'" in printed


def test_a_libtorch_program_trains_its_module_and_its_task_against_the_installed_library(tmp_path):
    output_of("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "prefix")
    printed = build_example(tmp_path / "prefix", tmp_path / "example", *COMPILER, program="train_example")
    losses = dict(line.split(": ") for line in printed.splitlines())
    assert max(float(losses["own loop"]), float(losses["as a task"])) < 0.005  # The ripple's variance is 0.25.
    assert "Largest error" in (tmp_path / "example" / losses["report"]).read_text()


def test_the_library_exports_its_interface_and_hides_the_rest():
    lines = output_of("nm", "-DC", "--defined-only", ROOT / "build" / "lib" / "libpalmette.so").splitlines()
    public = "\n".join(line for line in lines if line.endswith("@@PALMETTE"))
    assert all(f" palmette::{name}(" in public for name in ("register_task", "Optimizer::step", "sparse_conv2d"))
    assert not re.search(r" palmette::(ops|io|training|language|distributed|kernels)::\w+\(", public)
    assert not [line for line in lines if "palmette::" not in line and "PALMETTE" not in line.split()[-1].split("@")[0]]
    assert "TableReader" not in "".join(lines) and len(lines) < 500


def test_run_builds_the_command_with_one_domain():
    assert "--gap" in output_of(ROOT / "run", "mts", "--help")
    verbs = output_of(ROOT / "build" / "lib" / "palmette-caching", "--help")
    assert "mts" in verbs and "prune" not in verbs


def test_run_finds_the_domain_of_a_config_and_of_a_run(tmp_path):
    (tmp_path / "run.json").write_text('{"settings": {"model.kind": "mlp", "task.kind": "regress"}}')
    (tmp_path / "plain.toml").write_text('[task]\n# kind = "pde"\ntext = "notes.txt"\n')
    function = re.search(r"domains_of\(\) \{.*?\n\}", (ROOT / "run").read_text(), re.DOTALL)[0]
    for words, domains in [
        (["train", ROOT / "examples" / "poisson.toml"], ["pde"]),
        (["train", ROOT / "examples" / "poisson.toml", "--set", "task.kind=lm"], ["language", "pde"]),
        (["train", tmp_path / "plain.toml"], []),
        (["predict", tmp_path, "-o", "p.csv"], ["tabular"]),
        (["report", tmp_path], ["tabular"]),
        (["methods"], []),
    ]:
        script = f'set -euo pipefail; root={ROOT}; {function}; domains_of "$@"'
        assert output_of("bash", "-c", script, "run", *words).split() == domains


def test_the_built_command_takes_no_library_from_the_working_folder(tmp_path):
    (tmp_path / "libc10.so").write_text("not a library")
    assert "sparseswaps" in output_of("palmette", "methods", cwd=tmp_path)
