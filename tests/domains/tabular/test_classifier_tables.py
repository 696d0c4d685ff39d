"""Which rows, columns and classes a classifier takes from a table."""

import json
import random
import re

import numpy as np
import palmette
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from support import run


def table(header, row, count=60):
    """`row` makes the cells from its number and from two draws."""
    draw = random.Random(0)
    rows = (row(i, round(draw.random(), 4), round(draw.random(), 4)) for i in range(count))
    return "".join(",".join(map(str, cells)) + "\n" for cells in [*([[header]] if header else []), *rows])


def attempt(tmp_path, content, **task):
    if content is not None:
        (tmp_path / "in.csv").write_text(content)
    keys = {"kind": "classify", "inputs": "in.csv"} | task
    (tmp_path / "c.toml").write_text("".join(f"task.{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    return run("train", tmp_path / "c.toml", "-o", tmp_path / "run", "--force", "--set", "train.steps=1")


def learnt(tmp_path, content, **task):
    """The samples for training and for validation, the features and the classes."""
    done = attempt(tmp_path, content, **task)
    assert done.returncode == 0, done.stderr
    counts = re.search(r"(\d+) samples for training and (\d+) for validation", done.stderr)
    with safe_open(tmp_path / "run" / "model.safetensors", "pt") as file:
        facts = next(json.loads(text)["facts"] for text in file.metadata().values() if '"facts"' in text)
    return int(counts[1]), int(counts[2]), facts["columns"] or facts["places"], facts["classes"]


def refused(tmp_path, content, **task):
    done = attempt(tmp_path, content, **task)
    assert done.returncode == 2, done.stderr
    return done.stderr.partition("error:")[2]


AB = ["a", "b"]


@pytest.mark.parametrize(
    ("content", "features", "classes"),
    [
        (table("label,a,b", lambda i, a, b: (["#1 grade", "ok"][i % 2], a, b)), AB, ["#1 grade", "ok"]),
        (table("label,a,b", lambda i, a, b: (f"#{i % 2}f0", a, b)), AB, ["#0f0", "#1f0"]),
        (table("label,a,b\n-,cm,count", lambda i, a, b: (i % 2, a, i % 3)), AB, ["0", "1"]),
        (table("400,450,label", lambda i, a, b: (a, b, "xy"[i % 2])), ["400", "450"], ["x", "y"]),
        (table("400,450,grade", lambda i, a, b: (a, b, "xy"[i % 2])), ["400", "450"], ["x", "y"]),
        (table("2019,2020,grade", lambda i, a, b: (a, b, i % 2)), ["2019", "2020"], ["0", "1"]),
        (table("0,1,2", lambda i, a, b: (a, b, "xy"[i % 2])), ["0", "1"], ["x", "y"]),
        (table("has_id,b,label", lambda i, a, b: (i % 2, b, ["Na", "K"][i // 30])), ["has_id", "b"], ["K", "Na"]),
        (table("CO,NO,Id,label", lambda i, a, b: (a, b, a + b, i % 2)), ["CO", "NO", "Id"], ["0", "1"]),
        (table("a,b,label", lambda i, a, b: (a, b, "xy"[i % 2])) + "3,4,Total\n", AB, ["x", "y"]),
        (table("Id,a,b,Species", lambda i, a, b: (i + 1, a, b, "xy"[i // 30])), AB, ["x", "y"]),
        (table("a,case,b,label", lambda i, a, b: (a, i * 7 % 60, b, i % 2)), AB, ["0", "1"]),
        (table("PatientID,a,b,label", lambda i, a, b: (f"P-{i}", a, b, i % 2)), AB, ["0", "1"]),
        (table("", lambda i, a, b: (i, a, b, "xy"[i % 2])), [2, 3], ["x", "y"]),
        (table('"a","b","kind"', lambda i, a, b: (f'"{i + 1}"', a, b, "xy"[i % 2])), AB, ["x", "y"]),
        (table("a,b,label", lambda i, a, b: (a, i % 3 == 0, ["None", "mild"][i % 2])), AB, ["None", "mild"]),
        (table("a,b,label", lambda i, a, b: (a, b, ["007", "12"][i % 2])), AB, ["007", "12"]),
        (table("a,b,label", lambda i, a, b: (a, b, ["1.0", "10", "1", "2"][i % 4])), AB, ["1", "2", "10"]),
    ],
    ids=lambda value: str(value)[:25],
)
def test_every_row_is_a_sample(content, features, classes, tmp_path):
    assert learnt(tmp_path, content) == (48, 12, features, classes)
    assert len(palmette.predict(tmp_path / "run", tmp_path / "in.csv")["label"]) == 60


@pytest.mark.parametrize(
    ("content", "message", "keys", "outcome"),
    [
        (
            table("Survived,Age,Pclass", lambda i, a, b: (i % 2, a, i % 3)),
            "column 'Survived' or 'Pclass'. Name their column with task.label_column",
            {"label_column": "survived"},
            (48, 12, ["Age", "Pclass"], ["0", "1"]),
        ),
        (
            table("", lambda i, a, b: (i % 2, a, i % 3)),
            "column 1 or 3",
            {"label_column": 1, "columns": [2]},
            (48, 12, [2], ["0", "1"]),
        ),
        (
            table("a,b,label", lambda i, a, b: (a, b, ["yes", "No", "Yes", "yes"][i % 4])),
            "'Yes' and 'yes' may be one class or two",
            {"similar_labels": "merge"},
            (48, 12, AB, ["No", "yes"]),
        ),
        (
            table("a,b,label", lambda i, a, b: (a, b, ["007", "7"][i % 2])),
            "'007' and '7'",
            {"similar_labels": "apart"},
            (48, 12, AB, ["007", "7"]),
        ),
        (
            table("a,b,label", lambda i, a, b: ("NA" if i % 6 == 0 else a, b, "xy"[i % 2])),
            "line 2, column 'a': 'NA'",
            {"incomplete_rows": "drop"},
            (40, 10, AB, ["x", "y"]),
        ),
        (
            table("a,town,b,label", lambda i, a, b: (a, ["Ely", "Ayr"][i % 2], b, i % 2)),
            "task.ignore_columns",
            {"ignore_columns": "town"},
            (48, 12, AB, ["0", "1"]),
        ),
        (
            table("n,a,label", lambda i, a, b: (3 * i, a, i // 30)),
            "may just number the rows",
            {"keep_ids": True},
            (48, 12, ["n", "a"], ["0", "1"]),
        ),
        (
            table("a,a,b,label", lambda i, a, b: (a, b, a + b, i % 2)),
            "two columns are called 'a'",
            {"ignore_columns": "a"},
            (48, 12, ["b"], ["0", "1"]),
        ),
        (
            table("", lambda i, a, b: (a, b, "xy"[i % 2] if i else "z")),
            'task.header = 1 or task.header = "none"',
            {"header": "none"},
            (48, 12, [1, 2], ["x", "y", "z"]),
        ),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_doubt_names_the_key_that_settles_it(content, message, keys, outcome, tmp_path):
    assert message in refused(tmp_path, content)
    assert learnt(tmp_path, content, **keys) == outcome


def test_a_table_without_labels_is_not_given_some(tmp_path):
    assert "seems to hold no labels" in refused(tmp_path, table("a,price", lambda i, a, b: (a, int(b * 9000))))


def test_missing_is_missing_unless_it_is_a_class(tmp_path):
    content = table("a,b,label", lambda i, a, b: (a, b, ["NA", "?", "", "EU", "AS", "EU"][i % 6]))
    assert "leaving out 30 rows of 60, the first at" in attempt(tmp_path, content).stderr
    assert learnt(tmp_path, content) == (24, 6, AB, ["AS", "EU"])
    assert learnt(tmp_path, content, missing="?") == (32, 8, AB, ["AS", "EU", "NA"])


def test_labels_in_a_file_of_their_own(tmp_path):
    inputs = table("a,b,label", lambda i, a, b: (a, b, i % 2))
    for heading in ("", "label\n", "Iris kind\n"):
        (tmp_path / "l.txt").write_text(heading + "Iris setosa\n#2\n" * 30)
        assert learnt(tmp_path, inputs, labels="l.txt") == (48, 12, AB, ["#2", "Iris setosa"])


def test_labels_stay_with_their_samples(tmp_path):
    inputs = table("id,a,b", lambda i, a, b: (i, a, b))
    (tmp_path / "l.txt").write_text("species\n" + "cat\ndog\n" * 20 + "\n" + "dog\n" * 19)
    assert learnt(tmp_path, inputs, labels="l.txt") == (47, 12, AB, ["cat", "dog"])
    (tmp_path / "l.csv").write_text(table("id,label", lambda i, a, b: (i * 7 % 60, i % 2)))
    assert "line 3: 'id' is 1, and at" in refused(tmp_path, inputs, labels="l.csv")


def test_parquet_with_a_list_of_features(tmp_path):
    rows = [{"id": i, "e": [i % 7 / 8, i / 64], "label": [True, False, None][i % 3]} for i in range(60)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    assert learnt(tmp_path, None, inputs="in.parquet") == (32, 8, ["e.0", "e.1"], ["false", "true"])


def test_held_out_rows_never_reach_training(tmp_path):
    header, *rows = table("a,b,label", lambda i, a, b: (a, b, i % 2)).splitlines(keepends=True)
    (tmp_path / "held.csv").write_text(
        "label,b,a\n" + "".join(",".join(r.strip().split(",")[::-1]) + "\n" for r in rows[:10])
    )
    assert learnt(tmp_path, header + "".join(rows), validation_inputs="held.csv")[:2] == (50, 10)
    assert "nothing to train on" in refused(tmp_path, None, validation_inputs="in.csv")
    assert learnt(tmp_path, None, validation_inputs="in.csv", allow_overlap=True)[:2] == (60, 60)

    # Noise that is listed five times could be learnt by heart, if its copies were on both sides.
    (tmp_path / "in.csv").write_text(header + "".join(rows * 5))
    settings = {"task.kind": "classify", "task.inputs": tmp_path / "in.csv", "train.steps": 3000, "model.width": 128}
    honest = palmette.train(None, tmp_path / "a", settings=settings)["accuracy"]
    leaky = palmette.train(None, tmp_path / "b", settings=settings | {"task.allow_overlap": True})["accuracy"]
    assert honest < 0.8 and leaky > 0.9
    few = table("a,b,c,d,e,f,label", lambda i, a, b: (*(int(a * 3**k) % 3 for k in range(1, 7)), i % 2), 300)
    (tmp_path / "held.csv").write_text("".join(few.splitlines(keepends=True)[:61]))
    assert learnt(tmp_path, few, validation_inputs="held.csv")[0] <= 240
    # A truth table has no rows to spare.
    xor = table("a,b,label", lambda i, a, b: (i % 2, i // 2 % 2, (i + i // 2) % 2))
    assert learnt(tmp_path, xor)[:2] == (48, 12)


def test_a_whole_batch_in_pieces_gives_the_loss_of_its_samples(tmp_path):
    rows = np.random.default_rng(0).normal(size=(40_000, 2))
    np.savez(tmp_path / "a.npz", x=rows, y=np.arange(40_000) % 900)
    task = {"kind": "classify", "inputs": tmp_path / "a.npz", "validation_inputs": tmp_path / "a.npz"}
    settings = {"task": task | {"allow_overlap": True}, "train.batch": 0, "train.steps": 2, "optimizer.name": "lbfgs"}
    done = palmette.train(None, tmp_path / "run", settings=settings)
    first = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[0])["validation_loss"]
    assert done["loss"] == pytest.approx(done["validation_loss"], rel=1e-5) and done["loss"] < first
