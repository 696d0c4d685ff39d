import re

import palmette
from support import ROOT


def test_the_python_examples_run(trained, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").symlink_to(text)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL):
        exec(example.replace("distilbert/distilgpt2", str(trained)), names)
    assert names["record"]["sparsity"] == 0.5
    assert (names["layer"].weight == 0).float().mean() == 0.5


def test_every_option_that_the_docs_name_exists():
    options = {method["name"]: method["options"] for method in palmette.methods()}
    text = "".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    named = re.findall(rf"\b({'|'.join(options)})\.(?!cpp)([a-z0-9]+)\b", text)
    assert named and all(option in options[method] for method, option in named)
