"""Makes a wheel that holds every dependency but torch and MPI, and tries it beside PyPI's torch alone."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from .check_install import ROOT, output_of, use
from .torch_requirement import OLDEST

MOST_BYTES = 40e6
PLATFORM = f"manylinux_2_35_{os.uname().machine}"  # ICU needs the libstdc++ of GCC 12.
# What the wheel takes from torch, from pyarrow and from the machine's MPI.
NOT_BUNDLED = ("libtorch*", "libc10*", "libgomp*", "libcuda*", "libarrow*", "libparquet*", "libmpi*")
RUN_PATH = "$ORIGIN:$ORIGIN/lib:$ORIGIN/../lib:$ORIGIN/../../torch/lib:$ORIGIN/../../pyarrow"
COMPILED_IN = ("cli11", "nlohmann_json", "pybind11", "ca-certificates", "tqdm", "cuda-cudart-static")
PREFIX = Path(sys.prefix)


def say(text: str) -> None:
    print(f"wheel: {text}", file=sys.stderr, flush=True)


def environment_with_torch(version: str, folder: Path) -> Path:
    """A virtual environment that holds PyPI's torch and nothing else. Returns its site-packages."""
    if not (folder / ".ready").exists():
        say(f"installing torch {version} from PyPI (once, several GB)")
        output_of(sys.executable, "-m", "venv", folder)
        output_of(folder / "bin" / "pip", "install", "--no-cache-dir", "--no-compile", f"torch=={version}.*")
        (folder / ".ready").touch()
    return next(folder.glob("lib/python*/site-packages"))


def peers_for(environment: Path) -> Path:
    """A folder with transformers and what it needs, apart from the environment, which stays bare."""
    if not ((folder := environment / "peers") / ".ready").exists():
        output_of(environment / "bin" / "pip", "install", "--no-compile", "--target", folder, "transformers")
        (folder / ".ready").touch()
    return folder


def built(torch_site: Path, build: Path, folder: Path) -> Path:
    """Compiles an ordinary wheel, and returns the folder into which it is unpacked."""
    defines = {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_LINKER_TYPE": "LLD",
        "CMAKE_CUDA_LINKER_TYPE": "DEFAULT",
        "CMAKE_CUDA_HOST_COMPILER": next(PREFIX.glob("bin/*-conda-linux-gnu-g++")),
        "CMAKE_REQUIRE_FIND_PACKAGE_CUDAToolkit": "ON",
        "PALMETTE_MPIRUN": "mpirun",
    }
    settings = [f"-Cbuild-dir={build}", *(f"-Ccmake.define.{key}={value}" for key, value in defines.items())]
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", folder / "plain"]
    output_of(*pip, *settings, ROOT, env=os.environ | {"PYTHONPATH": str(torch_site)})
    output_of(sys.executable, "-m", "wheel", "unpack", *(folder / "plain").iterdir(), "-d", folder / "unpacked")
    return next((folder / "unpacked").iterdir())


def binaries_in(tree: Path) -> list[Path]:
    return [*(tree / "palmette").rglob("*.so"), tree / "palmette" / "bin" / "palmette"]


def add_files(tree: Path) -> None:
    """Adds what is no shared library: tqdm, and the certificates that libcurl would seek in this environment."""
    shutil.copy(PREFIX / "ssl" / "cacert.pem", tree / "palmette" / "lib")
    tqdm = str(metadata.distribution("tqdm").locate_file("tqdm"))
    shutil.copytree(tqdm, tree / "palmette" / "bundled" / "tqdm", ignore=shutil.ignore_patterns("__pycache__"))
    (listing,) = tree.glob("*.dist-info/METADATA")
    listing.write_text(re.sub(r"Requires-Dist: tqdm.*\n", "", listing.read_text("utf-8")), "utf-8")


def add_licences(tree: Path) -> None:
    """Copies the licence of each package that has a library or headers in the wheel."""
    bundled = {re.split(r"-[0-9a-f]{8}\.", path.name)[0] for path in (tree / "palmette.libs").iterdir()}
    (info,) = tree.glob("*.dist-info")
    for record in (PREFIX / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        libraries = {Path(name).name.split(".")[0] for name in package["files"] if re.match(r"lib/[^/]*\.so", name)}
        if package["name"] in COMPILED_IN or libraries & bundled:
            target = info / "licenses" / f"{package['name']}-{package['version']}"
            target.mkdir(parents=True)
            (target / "SPDX.txt").write_text(f"{package['license']}\n")
            for texts in Path(package["extracted_package_dir"]).glob("info/licenses"):
                shutil.copytree(texts, target, dirs_exist_ok=True)


def packed(tree: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    output_of(sys.executable, "-m", "wheel", "pack", tree, "-d", folder)
    return next(folder.glob("*.whl"))


def with_libraries(tree: Path, folder: Path) -> Path:
    """Lets auditwheel copy the libraries in, and returns the folder into which the result is unpacked."""
    for binary in binaries_in(tree):
        output_of("patchelf", "--set-rpath", RUN_PATH, binary)
    repair = ["auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "-w", folder / "repaired"]
    excluded = [f"--exclude={pattern}" for pattern in NOT_BUNDLED]
    searched = os.environ | {"LD_LIBRARY_PATH": str(PREFIX / "lib")}
    output_of(*repair, *excluded, packed(tree, folder / "completed"), env=searched)
    output_of(sys.executable, "-m", "wheel", "unpack", *(folder / "repaired").iterdir(), "-d", folder / "whole")
    return next((folder / "whole").iterdir())


def try_out(wheel: Path, environment: Path, folder: Path) -> None:
    """Installs it without an index, and uses it from an empty folder with none of the build's libraries."""
    pip = [environment / "bin" / "python", "-I", "-m", "pip"]
    output_of(*pip, "install", "--no-index", wheel)
    try:
        for binary in binaries_in(next(environment.glob("lib/python*/site-packages"))):
            loaded = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
            if f"{PREFIX}/lib/" in loaded:
                raise RuntimeError(f"{binary.name} loads a library from outside the wheel:\n{loaded}")
        folder.mkdir()
        site = next(environment.glob("lib/python*/site-packages"))
        for_cuda = next(site.rglob("libpalmette_device_cuda.so"))
        output_of(environment / "bin" / "python", "-I", "-c", f"import ctypes, torch; ctypes.CDLL({str(for_cuda)!r})")
        if b"ProcessGroupNCCL" not in for_cuda.read_bytes():
            raise RuntimeError("the CUDA library was built without NCCL")
        output_of(environment / "bin" / "palmette", "check", "--quick", cwd=folder, env={"HOME": str(folder)})
        output_of(*pip, "install", "--no-index", "--no-deps", "--target", apart := folder / "apart", wheel)
        output_of(apart / "bin" / "palmette", "--version", env={"PYTHONPATH": str(apart)})  # Away from torch.
        shutil.rmtree(apart)
        use(environment, folder, ranks=shutil.which("mpirun", path=os.defpath) is not None)
        with_peers = {"HOME": str(folder), "PYTHONPATH": f"{ROOT}:{peers_for(environment)}"}
        benchmarks = ["-B", "-m", "bench.gpu", "--device", "cpu", "--tiny"]
        output_of(environment / "bin" / "python", *benchmarks, cwd=folder, env=with_peers)
    finally:
        output_of(*pip, "uninstall", "--yes", "palmette")


def torch_version(text: str) -> str:
    oldest = OLDEST.removeprefix("torch>=")
    if not re.fullmatch(r"\d+\.\d+", text) or [*map(int, text.split("."))] < [*map(int, oldest.split("."))]:
        raise argparse.ArgumentTypeError(f"'{text}' is not {oldest} or a later minor version")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run wheel", description=__doc__, allow_abbrev=False)
    parser.add_argument("--torch", type=torch_version, required=True, help="the minor version of torch, such as 2.11")
    parser.add_argument("--python", default="3.12", help="the minor version of Python [3.12]")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="for the wheel [dist/torch-VERSION]")
    arguments = parser.parse_args()
    name = f"torch-{arguments.torch}-python-{arguments.python}"
    environment = PREFIX / name
    output = arguments.output or ROOT / "dist" / f"torch-{arguments.torch}"
    torch_site = environment_with_torch(arguments.torch, environment)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        say("compiling (about ten minutes on two cores)")
        tree = built(torch_site, ROOT / f"build-{name}", folder)
        say("adding the libraries")
        add_files(tree)
        tree = with_libraries(tree, folder)
        add_licences(tree)
        wheel = packed(tree, folder / "final")
        if (size := wheel.stat().st_size) > MOST_BYTES:
            sys.exit(f"wheel: it has {size / 1e6:.1f} MB, and may have {MOST_BYTES / 1e6:.0f}")
        say(f"trying it out ({size / 1e6:.1f} MB)")
        try_out(wheel, environment, folder / "use")
        output.mkdir(parents=True, exist_ok=True)
        print(shutil.copy(wheel, output))


if __name__ == "__main__":
    main()
