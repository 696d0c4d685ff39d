"""Runs the C++ and Python tests: all of them, those of some subjects, or those whose names match an expression."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TESTS = Path("tests")
PROGRAMS = Path("build/lib")
# The environments of other programs, each with the subject whose tests use it.
ENVIRONMENTS = {
    "PALMETTE_READERS=tests/environment.yml": "train",
    "PALMETTE_RUNTIMES=tests/runtimes.yml": "language",
    "PALMETTE_CUDA=tests/cuda.yml": "simulated",
}
CORES = os.process_cpu_count() or 1
WORKERS = min(4, 1 + CORES)  # One more than the cores, since tests often wait for a process.


@dataclass
class Subject:
    """A folder of tests/ or of tests/domains/ that holds tests."""

    folder: Path

    @property
    def program(self) -> str | None:
        return f"{self.folder.name}_tests" if any(self.folder.rglob("*_test.cpp")) else None

    @property
    def has_python(self) -> bool:
        return any(self.folder.rglob("test_*.py"))


@dataclass
class Selection:
    subjects: dict[str, Subject]
    pattern: str
    quick: bool


def all_subjects() -> dict[str, Subject]:
    folders = sorted(path for path in [*TESTS.glob("*/"), *TESTS.glob("domains/*/")] if path.name != "domains")
    return {path.name: subject for path in folders if (subject := Subject(path)).program or subject.has_python}


def select(words: list[str], quick: bool) -> Selection:
    known = all_subjects()
    if words and all(word in known for word in words):
        return Selection({word: known[word] for word in words}, "", quick)
    return Selection(known, "|".join(words), quick)


def needs(selection: Selection) -> list[str]:
    """The CMake targets, the domains if it needs only some, and VARIABLE=FILE for each environment."""
    subjects = selection.subjects.values()
    found = [subject.program for subject in subjects if subject.program]
    if any(subject.has_python for subject in subjects):
        found.append("for_python_tests")
    if all(subject.folder.parent.name == "domains" for subject in subjects):
        found.append("domains:" + ";".join(selection.subjects))
    if not selection.quick:
        found += [setting for setting, subject in ENVIRONMENTS.items() if subject in selection.subjects]
    return found


def test_names(program: Path) -> list[str]:
    listing = subprocess.run([program, "--gtest_list_tests"], capture_output=True, text=True, check=True).stdout
    names, suite = [], ""
    for line in listing.splitlines():
        if line.startswith(" "):
            names.append(suite + line.split()[0])
        elif line:
            suite = line.split()[0]
    return names


def run_program(name: str, pattern: str) -> bool | None:
    """Whether the program's matching tests pass, or None if it has none."""
    program, chosen = PROGRAMS / name, ["*"]
    if pattern:
        chosen = [test for test in test_names(program) if re.search(pattern, test, re.IGNORECASE)]
    if not chosen:
        return None
    words = [str(program), "--gtest_brief=1", "--gtest_filter=" + ":".join(chosen)]
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    skipped = "[  SKIPPED ]" in done.stdout
    passed = done.returncode == 0 and not (skipped and os.environ.get("CI") == "true")
    totals = re.search(r"(\d+) tests? from .* ran\. \((\d+) ms", done.stdout)
    if passed and totals and not skipped:
        print(f"{name}: {totals[1]} passed in {int(totals[2]) / 1000:.1f}s", flush=True)
    else:
        verdict = "some were skipped" if passed else "FAILED" if done.returncode else "FAILED: CI=true allows no skip"
        print(f"{done.stdout}{name}: {verdict} (status {done.returncode})", flush=True)
    return passed


def run_python(selection: Selection) -> bool | None:
    """Whether the selected Python tests pass, or None if there are none."""
    no_tests = 5  # pytest's status
    words = [str(subject.folder) for subject in selection.subjects.values() if subject.has_python]
    if not words:
        return None
    if selection.quick:
        words.append("--quick")
    words += [f"--match={selection.pattern}"] if selection.pattern else ["-n", str(WORKERS), "--dist", "worksteal"]
    share = {} if selection.pattern else {"OMP_NUM_THREADS": str(max(1, CORES // WORKERS))}
    status = subprocess.run([sys.executable, "-m", "pytest", *words], env=os.environ | share).returncode
    return None if status == no_tests else status == 0


def run(selection: Selection) -> int:
    os.environ["PALMETTE_TUNING"] = "off"  # The user's own cost model would change the last bits.
    os.environ.update(OMP_WAIT_POLICY="passive", KMP_BLOCKTIME="0")  # Tests run side by side, so no thread may spin.
    programs = [subject.program for subject in selection.subjects.values() if subject.program]
    with ThreadPoolExecutor(WORKERS) as pool:
        verdicts = pool.map(lambda name: run_program(name, selection.pattern), programs)
    outcomes = dict(zip(programs, verdicts, strict=True))
    outcomes["the Python tests"] = run_python(selection)
    if failed := [name for name, passed in outcomes.items() if passed is False]:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    elif not any(outcomes.values()):
        print(f"no test matches '{selection.pattern}'. The subjects are {', '.join(all_subjects())}", file=sys.stderr)
    return int(bool(failed) or not any(outcomes.values()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run test", description=__doc__)
    parser.add_argument("words", nargs="*", metavar="SUBJECT|REGEX", help=f"a subject is {', '.join(all_subjects())}")
    parser.add_argument("--quick", action="store_true", help="leave out the slow tests, and most cases of the others")
    parser.add_argument("--needs", action="store_true", help="only print what must first be built")
    if "--needs" in sys.argv and {"-h", "--help"} & set(sys.argv):
        return 0  # Help needs no build.
    arguments = parser.parse_intermixed_args()
    selection = select(arguments.words, arguments.quick)
    try:
        re.compile(selection.pattern)
    except re.error as error:
        parser.error(f"'{selection.pattern}' is neither a subject nor a regular expression: {error}")
    if arguments.needs:
        print(*needs(selection))
        return 0
    return run(selection)


if __name__ == "__main__":
    sys.exit(main())
