"""The examples of every domain."""

import pytest
from support import refusal, result
from training import EXAMPLES


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(EXAMPLES.glob("*.toml")) if path.stem.split("-")[0] not in ("lm", "sparse", "screens")],
    ids=lambda path: path.stem,
)
def test_every_example_starts_and_is_drawn(path, tmp_path):
    assert result("train", path, "-o", tmp_path / "run", "--set", "train.steps=2")["stop_reason"] == "steps"
    page = (tmp_path / "run" / "report.html").read_text()
    assert ("<h2>Solution" in page) == (path.stem not in ("spirals", "springs", "chat")) and "nan," not in page


def test_only_a_language_model_is_planned():
    assert "for language models" in refusal("plan", EXAMPLES / "poisson.toml")
