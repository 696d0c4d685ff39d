"""The page of `palmette report`."""

import re

import palmette
from support import refusal, result
from training import train


def test_the_report_overlays_runs_offline_and_keeps_names_as_text(tmp_path, text):
    folders = [tmp_path / "<b>one", tmp_path / "two"]
    train(folders[0], text)
    train(folders[1], text, optimizer__name="adamw")
    with open(folders[1] / "metrics.jsonl", "a") as file:
        file.write('{"step": 21, "lo')
    page = (tmp_path / result("report", *folders, cwd=tmp_path)["report"]).read_text()
    assert page.count("<polyline") == 2 * 7 and "seconds of training" in page
    assert not re.search("<b>one|<script|https?:|nan|inf\\b", page)
    assert "--force" in refusal("report", *folders, cwd=tmp_path)
    assert "not a training run" in refusal("report", tmp_path)
    assert palmette.write_report(folders[1]) == folders[1] / "report.html"
