"""Checks formatting, static analysis, types and the direction of the layers. With --fix, formats first."""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Each of the engine's subjects may include only itself and those before it.
ENGINE = re.findall(r"set\(engine_subjects (.*)\)", Path("CMakeLists.txt").read_text())[0].split()
DOMAINS = sorted(path.name for path in Path("src/domains").iterdir())
TASK_KINDS = [path.stem.removesuffix("_task") for path in Path("src/domains").rglob("*_task.cpp")]
# What a subject must not include although it comes earlier.
UNKNOWN_TO = {"backend": {"ATen", "c10", "torch"}, "nn": {"io"}, "optim": {"io"}}
# The public headers that a domain implements. palmette/jobs/prune.h is not listed, since its options also steer the
# engine's pruning of any module.
DOMAIN_HEADERS = {
    "language": {"jobs/evaluate.h", "jobs/generate.h", "jobs/pack.h", "jobs/plan.h"},
    "caching": {"jobs/replay.h", "jobs/serve_tasks.h", "learned/cache.h"},
}
NAMES_A_DOMAIN = re.compile(rf'\b(?:{"|".join(DOMAINS)})::|[=!]= "(?:{"|".join(TASK_KINDS)})"')
INCLUDE = re.compile(r'^#include ["<](.+)[">]', re.MULTILINE)
USING = re.compile(r"^using [\w:]+::(\w+);", re.MULTILINE)
CONSTANTS = re.compile(r"^constexpr [^;]*;", re.MULTILINE)
INCLUDE_ROOTS = [Path(name) for name in ("include", "src", "cli", "python", "tests", "examples")]


def cpp_files() -> list[Path]:
    return sorted(
        path for folder in INCLUDE_ROOTS for path in folder.rglob("*") if path.suffix in (".cpp", ".cu", ".h")
    )


def subject_of(name: str) -> str:
    """The subject of a path within src/ or include/, or the library that any other header is from."""
    first, second, *_ = [*name.split("/"), ""]
    if first == "palmette":
        owners = [domain for domain, headers in DOMAIN_HEADERS.items() if name.removeprefix("palmette/") in headers]
        return owners[0] if owners else "core"
    return second if first == "domains" else first


def forbidden_to(subject: str) -> set[str]:
    backend = set() if subject in ("backend", "ops") else {"backend"}
    if subject in ENGINE:
        return {*ENGINE[ENGINE.index(subject) + 1 :], *DOMAINS, *UNKNOWN_TO.get(subject, ()), *backend}
    used = re.findall(r"USES ([a-z ]+)", Path("src/domains", subject, "CMakeLists.txt").read_text())
    return {*DOMAINS, *backend} - {subject, *" ".join(used).split()}


def layer_faults(path: Path, text: str) -> list[str]:
    """The includes that point the wrong way, and the places where the engine names a domain."""
    included = INCLUDE.findall(text)
    if path.parts[0] == "include":  # Internal headers are not installed.
        return [f"{path}: may not include {name}" for name in included if (Path("src") / name).exists()]
    if path.parts[0] in ("cli", "python"):  # Only a domain's own binding may include it.
        allowed = path.stem if path.parent.name == "domains" else ""
        return [f"{path}: may not include {name}" for name in included if subject_of(name) in {*DOMAINS} - {allowed}]
    if path.parts[0] != "src":
        return []
    own = subject_of(path.relative_to("src").as_posix())
    faults = [f"{path}: may not include {name}" for name in included if subject_of(name) in forbidden_to(own)]
    named = NAMES_A_DOMAIN.findall(text) if own in ENGINE else []
    return faults + [f"{path}: the engine may not name a domain, as in {found}" for found in named]


def unused_names(path: Path, text: str) -> list[str]:
    """Clang looks for unused using-declarations and constants only in a main file, which a batched one is not."""
    code = re.sub(r"//.*", "", text)
    names = USING.findall(code) + re.findall(r"\b(k[A-Z]\w*) =", " ".join(CONSTANTS.findall(code)))
    return [f"{path}: {name} is unused" for name in names if not re.search(rf"(?<!::)\b{name}\b(?! =\s)", code)]


def with_headers(path: Path, found: set[Path]) -> set[Path]:
    if path.is_file() and path not in found:
        found.add(path)
        for name in INCLUDE.findall(path.read_text()):
            for root in INCLUDE_ROOTS:
                with_headers(root / name, found)
    return found


def translation_units(sources: list[Path]) -> list[Path]:
    """The build's batch for each folder, then each file that is in none. Each unit pays for torch's headers."""
    compiled = {Path(entry["file"]) for entry in json.loads(Path("build/compile_commands.json").read_text())}
    batches = sorted(path for path in compiled if path.parent.name == "Unity")
    batched = {Path(name).resolve() for batch in batches for name in INCLUDE.findall(batch.read_text())}
    return batches + [path for path in sources if path.resolve() not in batched]


def tidy(source: Path) -> bool:
    """A pass is remembered by the contents of all that the file reads from the project, and by the environment."""
    digest = hashlib.sha256(sys.prefix.encode())
    for path in sorted(with_headers(source, {Path(".clang-tidy"), Path("CMakeLists.txt")})):
        digest.update(bytes(path) + path.read_bytes())
    stamp = Path(os.environ["PALMETTE_CACHE"]) / "tidy" / digest.hexdigest()
    if stamp.exists():
        return True
    done = subprocess.run(["clang-tidy", "--quiet", "-p", "build", source], capture_output=True, text=True)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
        return False
    stamp.parent.mkdir(exist_ok=True)
    stamp.touch()
    return True


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command).returncode == 0


def main() -> int:
    files = cpp_files()
    if sys.argv[1:] == ["--fix"]:
        succeeds("clang-format", "-i", *files)
        succeeds("ruff", "format", "--quiet")
        succeeds("ruff", "check", "--fix-only", "--quiet")
    faults = [fault for path in files for fault in layer_faults(path, path.read_text())]
    sources = [path for path in files if path.suffix == ".cpp"]
    unused = [fault for path in sources for fault in unused_names(path, path.read_text())]
    for fault in faults + unused:
        print(fault)
    passed = {
        "layers": not faults,
        "unused names": not unused,
        "clang-format": succeeds("clang-format", "--dry-run", "--Werror", *files),
        "ruff format": succeeds("ruff", "format", "--check", "--quiet"),
        "ruff": succeeds("ruff", "check", "--quiet"),
        "mypy": succeeds("mypy", "--no-error-summary"),
        # These call the package as a user does, so they are checked against the stubs that the build writes.
        "mypy of scripts": succeeds(
            "env",
            "MYPYPATH=build/python",
            "mypy",
            "--no-error-summary",
            "--cache-dir=.mypy_cache/scripts",
            "--explicit-package-bases",
            "tools",
            "bench",
        ),
    }
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        passed["clang-tidy"] = all(list(pool.map(tidy, translation_units(sources))))
    print("lint:", ", ".join(f"{name} {'ok' if ok else 'FAILED'}" for name, ok in passed.items()))
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
