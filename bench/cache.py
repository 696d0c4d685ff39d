"""Cache policies on the shared traces and on others, beside libCacheSim; and prompts that share their starts."""

import argparse
import statistics
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import palmette

from .harness import Case, Measurement, case_table, command, install_into, shared

PEER = "libcachesim==0.3.5"
SEEDS = range(5)
SIMPLE = ("lru", "sieve", "s3-fifo")
# The check values of Belady and LRU.
SHARED = {
    ("brightkite", 10): (33990, 43883),
    ("citi-bike", 100): (105192, 194423),
    ("cloudphysics", 1000): (87025, 94823),
    ("cloudphysics", 5000): (71311, 91527),
    ("tencent", 1000): (82212, 94865),
}
# The defaults of `learned` were chosen without these.
OTHERS = (("words", 1000), ("zipf", 20000), ("drifting", 2000), ("loop", 1000))


def made_up(name: str, count: int) -> Any:
    draw, steps = np.random.default_rng(0), np.arange(count)
    if name == "zipf":
        return (1e6 * draw.random(count) ** 5).astype(np.int64)  # An exponent of 0.8.
    return steps % 1500 if name == "loop" else steps // 10 + draw.geometric(1e-3, count)


def as_records(path: Path, ids: Any) -> Path:
    records = np.zeros(len(ids), [("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
    records["id"], records["size"], records["next"] = ids, 1, np.iinfo(np.int64).max
    order = np.argsort(ids, kind="stable")
    again = ids[order[1:]] == ids[order[:-1]]
    records["next"][order[:-1][again]] = order[1:][again] + 1
    records.tofile(path)
    return path


def traces(folder: Path, name: str) -> list[Path]:
    if name in ("brightkite", "citi-bike"):
        if not (folder / "data").exists():
            zipfile.ZipFile(shared("data/traces/brightkite_citibike.zip")).extractall(folder)
        return sorted(folder.glob("data/bk*" if name == "brightkite" else "data/citi*"))
    if name == "cloudphysics":
        return [shared("data/traces/cloudPhysicsIO.oracleGeneral.bin")]
    if name == "tencent":
        ids = np.loadtxt(shared("data/traces/tencentBlock.ns1326.sample.csv"), np.int64)[:, 1]
    elif name == "words":
        ids = np.unique(shared("data/text/wiki.test.raw").read_text(encoding="utf-8").split(), return_inverse=True)[1]
    else:
        ids = made_up(name, 2_000_000)
    return [as_records(folder / f"{name}.oracleGeneral", ids)]


def replayed(files: list[Path], size: int, policy: str, **options: Any) -> dict[str, Any]:
    return dict(palmette.replay_traces(files, size=size, policy=policy, progress=False, **options))


def mean_of(field: str, files: list[Path], size: int, policy: str, **options: Any) -> float:
    return statistics.fmean(replayed(files, size, policy, seed=seed, **options)[field] for seed in SEEDS)


def policies(folder: Path, name: str, size: int) -> Measurement:
    files = traces(folder, name)
    misses = {policy: replayed(files, size, policy)["misses"] for policy in ("belady", "fifo", *SIMPLE)}
    if (name, size) in SHARED and SHARED[name, size] != (misses["belady"], misses["lru"]):
        sys.exit(f"bench: {misses} are not the check values of {name}")
    misses |= {policy: mean_of("misses", files, size, policy) for policy in ("marker", "learned")}
    misses["untrained"] = mean_of("misses", files, size, "learned", settings={"learned.lr": 0})
    turns = [[replayed(files, size, policy) for policy in ("lru", "learned")] for _ in range(9)]
    alone, whole = (np.array([[done[key] for done in pair] for pair in turns]) for key in ("policy_seconds", "seconds"))
    worst = max(
        replayed([file], size, "learned", seed=seed)["misses"] / replayed([file], size, "lru")["misses"]
        for file in files
        for seed in SEEDS
    )
    return {policy: count / misses["lru"] for policy, count in misses.items()} | {
        "marker_over_belady": misses["marker"] / misses["belady"],
        "worst_file": worst,
        "lru_ns": 1e9 * alone[:, 0].min() / turns[0][0]["requests"],
        "learned_time_over_lru": np.median(alone[:, 1] / alone[:, 0]),
        "the_same_with_reading": np.median(whole[:, 1] / whole[:, 0]),
    }


def predictions(folder: Path, name: str, size: int) -> Measurement:
    """Misses over Belady's."""
    files, least = traces(folder, name), SHARED[name, size][0]
    measured = {"marker": mean_of("misses", files, size, "marker") / least}
    for predictor in ("perfect", "pleco", "adversarial"):
        measured[f"blind_{predictor}"] = replayed(files, size, "blind-oracle", predictor=predictor)["misses"] / least
        measured[predictor] = mean_of("misses", files, size, "follower-robust", predictor=predictor) / least
        unguarded = {"predictor": predictor, "settings": {"follower-robust.tolerance": 1e9}}
        measured[f"unguarded_{predictor}"] = mean_of("misses", files, size, "follower-robust", **unguarded) / least
    for gap in (1, 5):
        done = replayed(files, size, "follower-robust", settings={"follower-robust.gap": gap})
        measured |= {f"gap_{gap}": done["misses"] / least, f"gap_{gap}_queries": done["queries"] / done["requests"]}
    return measured | {"adversarial_over_marker": measured["adversarial"] / measured["marker"]}


def speed(folder: Path, name: str, size: int) -> Measurement:
    """Whole replays on one thread, with reading the file. The peer's table has the best of four sizes."""
    if not (folder / "peer").exists():
        install_into(folder / "peer", PEER)
    sys.path.append(str(folder / "peer"))
    import libcachesim

    (file,), measured = traces(folder, name), {}

    def peer(kind: str, hashpower: int) -> tuple[float, float]:
        options = libcachesim.ReaderInitParam(ignore_obj_size=True)
        reader = libcachesim.TraceReader(str(file), libcachesim.TraceType.ORACLE_GENERAL_TRACE, options)
        cache = getattr(libcachesim, kind)(cache_size=size, hashpower=hashpower)
        start = time.perf_counter()
        ratio = cache.process_trace(reader)[0]
        return time.perf_counter() - start, ratio

    for policy, kind in {
        "lru": "LRU",
        "fifo": "FIFO",
        "sieve": "Sieve",
        "s3-fifo": "S3FIFO",
        "belady": "Belady",
    }.items():
        turns = [(peer(kind, power), replayed([file], size, policy)) for power in (12, 14, 16, 18) * 4]
        seconds, ratio = min(theirs for theirs, _ in turns)
        own = min((done for _, done in turns), key=lambda done: done["seconds"])
        measured[f"{policy}_ns"] = 1e9 * own["seconds"] / own["requests"]
        measured[f"{policy}_speedup"] = seconds / own["seconds"]
        measured[f"{policy}_misses_over_peer"] = own["miss_ratio"] / ratio
    return measured


def peak_bytes(*words: object) -> int:
    """From a small parent, since a child's peak starts at the size of the process that forked it."""
    script = "import json, sys; from bench.harness import command; print(command(*sys.argv[1:])['peak_bytes'])"
    return int(subprocess.check_output([sys.executable, "-c", script, *map(str, words)]))


def memory(folder: Path) -> Measurement:
    """Megabytes, on traces whose ids never stop being new."""
    measured = {}
    for count in (2_000_000, 20_000_000):
        trace = as_records(folder / "long.oracleGeneral", made_up("drifting", count))
        for policy in (*SIMPLE, "fifo", "marker", "learned", "blind-oracle", "follower-robust", "belady"):
            flags = ["--predictor=pleco"] if policy in ("blind-oracle", "follower-robust") else []
            measured[f"{policy}_{count // 10**6}M"] = (
                peak_bytes("cache", trace, "--size=2000", "--policy", policy, *flags) / 1e6
            )
        trace.unlink()
    return measured


def prefixes(folder: Path) -> Measurement:
    """96 questions about 24 passages of some 200 tokens, a few of which are asked about most."""
    words = shared("data/text/wiki.valid.raw").read_text(encoding="utf-8").split()
    chosen = (24 ** np.random.default_rng(0).random(96)).astype(int)
    prompts = folder / "prompts.txt"
    prompts.write_text("".join(f"{' '.join(words[500 * p :][:170])} Question {i}:\n" for i, p in enumerate(chosen)))
    measured = {}
    for name, flags in {
        "none": ["--prefix-memory=0"],
        "all": [],
        **{policy: ["--prefix-memory=0.08", "--prefix-policy", policy] for policy in (*SIMPLE, "learned")},
    }.items():
        done = command("generate", "openai-community/gpt2", "--prompt-file", prompts, "--tokens=8", *flags)
        measured[f"{name}_seconds"] = done["seconds"]
        measured[f"{name}_reused"] = done["reused_tokens"] / sum(c["prompt_tokens"] for c in done["completions"])
    return measured


def ice_cream() -> Measurement:
    """The 100 instances of Antoniadis et al., with perfect predictions: the cost over the optimum, by the gap."""
    archive = zipfile.ZipFile(shared("data/traces/brightkite_citibike.zip"))
    orders = [archive.read(name).split() for name in archive.namelist() if name.startswith("data/ic")]
    measured = {}
    for gap in (1, 2, 5, 20, 10**6):
        runs = [palmette.serve_tasks([[1, 2] if o == b"V" else [4, 2] for o in own], gap=gap) for own in orders]
        measured[f"gap_{gap}"] = sum(run["cost"] for run in runs) / sum(run["optimal_cost"] for run in runs)
    return measured


def cases(folder: Path, _: argparse.Namespace) -> Iterator[Case]:
    for name, size in (*SHARED, *OTHERS):
        yield f"policies/{name}/{size}", partial(policies, folder, name, size)
    for name, size in SHARED:
        yield f"predictions/{name}/{size}", partial(predictions, folder, name, size)
    for name, size in (("cloudphysics", 1000), ("cloudphysics", 5000), ("tencent", 1000), ("zipf", 20000)):
        yield f"speed/{name}/{size}", partial(speed, folder, name, size)
    yield "memory", partial(memory, folder)
    yield "prefixes", partial(prefixes, folder)
    yield "ice-cream", ice_cream


def tables(results: dict[str, Measurement]) -> str:
    rows = [results[case] for name, size in SHARED if (case := f"policies/{name}/{size}") in results]
    if len(rows) < len(SHARED):
        return case_table(results)
    means = {policy: statistics.fmean(row[policy] for row in rows) for policy in (*SIMPLE, "learned")}
    means["best_of_three_on_each"] = statistics.fmean(min(row[policy] for policy in SIMPLE) for row in rows)
    return case_table(results | {"mean over the shared traces": means})
