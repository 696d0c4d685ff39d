import re

import palmette
from support import ROOT


def test_the_python_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert (names["layer"].weight == 0).float().mean() == 0.5


def test_every_option_that_the_docs_name_exists():
    options = {method["name"]: method["options"] for method in palmette.methods()}
    text = "".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    named = re.findall(rf"\b({'|'.join(options)})\.(?!cpp)([a-z]+)\b", text)
    assert named and all(option in options[method] for method, option in named)
