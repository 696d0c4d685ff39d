"""The CUDA library compiles. No test runs it, since that takes a GPU: `palmette check --device cuda` does."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, programs_of

pytestmark = pytest.mark.slow


def nvcc(*words):
    programs = programs_of("PALMETTE_CUDA")
    command = [programs / "nvcc", "-std=c++20", "-Werror=all-warnings", f"-I{ROOT / 'src'}", *words]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": f"{programs}:{os.defpath}"})
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_kernels_compile_for_ampere_and_hopper_and_keep_to_their_registers(tmp_path):
    targets = [f"-gencode=arch=compute_{version},code=sm_{version}" for version in (80, 90)]
    flags = ["-fmad=false", "--expt-relaxed-constexpr", "-Xptxas=-v"]
    report = nvcc(*targets, *flags, "-c", ROOT / "src/backend/cuda/kernels.cu", "-o", tmp_path / "k.o")
    kernels = re.findall(r"Compiling entry function '(\w+)' for 'sm_(\d+)'", report)
    assert sorted(name for name, target in kernels if target == "80") == sorted(n for n, t in kernels if t == "90")
    assert len(kernels) >= 30 and set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


def test_the_graphs_compile_against_torchs_headers(tmp_path):
    """The few lines for NCCL need the headers of all of CUDA's libraries, so only `./run wheel` compiles them."""
    (tmp_path / "include").mkdir()  # Only torch's own, since the rest are for another compiler.
    for name in ("ATen", "c10", "torch", "fmt", "nlohmann"):
        (tmp_path / "include" / name).symlink_to(f"{sys.prefix}/include/{name}")
    defines = ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
    folders = [f"-I{ROOT / 'include'}", "-isystem", tmp_path / "include"]
    nvcc(*defines, *folders, "--cuda", ROOT / "src/ops/cuda_module.cu", "-o", tmp_path / "module.ii")
