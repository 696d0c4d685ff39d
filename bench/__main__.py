import argparse
import re
from pathlib import Path

from . import (
    cache,
    chat,
    compress,
    distributed,
    multilevel,
    optimizers,
    pde,
    pipeline,
    prune,
    python,
    sparse,
    sparse_training,
    train,
    tune,
    vlm,
)
from .harness import Results

SUITES = {
    suite.__name__.removeprefix("bench.").replace("_", "-"): suite
    for suite in (
        compress,
        prune,
        sparse,
        train,
        python,
        pde,
        multilevel,
        distributed,
        pipeline,
        sparse_training,
        optimizers,
        vlm,
        chat,
        tune,
        cache,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description="Finished cases are kept, so a run can go on.")
    parser.add_argument("name", nargs="?", choices=SUITES, help="a suite; by default all")
    parser.add_argument("--only", default="", metavar="REGEX", help="run just the cases that match")
    parser.add_argument("--again", action="store_true", help="also run the chosen cases that have a result")
    parser.add_argument("--authors", type=Path, metavar="DIR", help="models pruned by the authors' code")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="a checkout of llama.cpp")
    for peer in ("nanogpt", "soap", "shampoo", "hypergradient", "opt-amsgrad"):
        parser.add_argument(f"--{peer}", type=Path, metavar="DIR", help="a checkout of its authors' code")
    arguments = parser.parse_args()
    for name in [arguments.name] if arguments.name else SUITES:
        results = Results(name)
        for case, measure in SUITES[name].cases(results.folder, arguments):
            if re.search(arguments.only, case) and (arguments.again or case not in results.values):
                results.record(case, measure)
        print(SUITES[name].tables(results.values))
        if stale := results.stale():
            print("Measured with an earlier build (--again repeats them):", ", ".join(stale))


main()
