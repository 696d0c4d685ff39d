"""The manual's examples run, and its links and the names of its options lead somewhere."""

import re
import subprocess

import palmette
import pytest
import torch
from support import ROOT, random_model, save

from tools import pictures, reference

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
TORCHRUN = (
    "GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --local-addr 127.0.0.1 "
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 example.py"
)


@pytest.fixture(autouse=True)
def all_threads(monkeypatch):
    """The examples run as a reader would run them."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def guide(name, language):
    return examples(f"docs/guides/{name}.md", language)


def shortened(script):
    """The script with four steps in each training run, or eight in a run that resumes."""
    script = re.sub(r" --set train.steps=\d+", "", script)
    script = re.sub(r"(palmette train \S*(poisson|plate|inverse)\.toml)", r"\1 --set task.accuracy=0", script)
    return re.sub(
        r"palmette train (?=(.*))",
        lambda found: f"{found[0]}--set train.steps={8 if '--resume' in found[1] else 4} ",
        script,
    )


@pytest.fixture
def shell(text, tmp_path, monkeypatch):
    """Runs a script in a working folder that has a notes.txt and the checkout's examples and sources."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").symlink_to(text)
    for name in ("examples", "src"):
        (tmp_path / name).symlink_to(ROOT / name)

    def run(script):
        done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tutorial", "last_output"),
    [("training", "often/model.safetensors"), ("pruning", "packed/packed.safetensors"), ("pde", "inverse/run.json")],
)
def test_the_tutorials_run(shell, tmp_path, tutorial, last_output):
    shell(shortened(pictures.script_of(tutorial)))
    assert (tmp_path / "runs" / last_output).exists()


def test_the_readmes_equation_is_that_of_its_example():
    assert examples("README.md", "toml")[0] in (ROOT / "examples" / "poisson.toml").read_text()


@pytest.mark.usefixtures("shell")
def test_the_python_examples_run(trained):
    names = {}
    for page in ("python", "python-pruning", "sparse-layers"):
        for example in guide(page, "python"):
            exec(example.replace("distilbert/distilgpt2", str(trained)), names)
    assert names["record"]["sparsity"] == 0.5
    assert isinstance(names["encoder"].layers[0].linear1, palmette.PackedLinear)
    model = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Linear(8, 8))
    exec(*examples("README.md", "python"), names | {"model": model})
    assert isinstance(model[0], palmette.PackedLinear)


def test_the_examples_of_compressing_run(shell, tmp_path):
    save(random_model("llama", intermediate_size=64), tmp_path / "MODEL")
    shell(guide("compressing", "sh")[0].replace("--bits 4", "--bits 12"))
    exec("".join(guide("compressing", "python")), names := {})
    assert (tmp_path / "small.gguf").exists() and names["record"]["bits_per_weight"] <= 4


def test_the_solvers_examples_run():
    exec(*guide("solvers", "python"), {})
    first, *others = guide("multilevel", "python")
    exec(first, names := {})
    assert names["optimizer"].counters()["admitted"] > 0
    for example in others:
        exec(example, names)


def test_the_commands_examples_run(shell, tmp_path):
    shell(*guide("command", "sh"))
    assert (tmp_path / "unpacked" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["training", "pde", "operators", "grids", "tables"])
def test_the_examples_of_each_task_run(shell, page):
    shell(shortened("".join(guide(page, "sh"))))


@pytest.mark.slow
@pytest.mark.parametrize(("page", "run"), [("distributed", "far"), ("pipelines", "piped"), ("planning", "planned")])
def test_the_examples_for_several_ranks_run_on_mpi(shell, tmp_path, page, run):
    shell(*guide(page, "sh"))
    assert (tmp_path / "runs" / run / "model.safetensors").exists()


@pytest.mark.slow
def test_the_python_examples_for_several_ranks_run_under_torchrun(shell, tmp_path):
    (tmp_path / "example.py").write_text("".join(guide("python-distributed", "python")))
    shell(TORCHRUN)


@pytest.mark.slow
def test_the_sparse_training_examples_run(shell):
    script = guide("sparse-training", "sh")[0].replace("--calibration", "--samples 4 --calibration")
    done = shell(script.replace("task.text=notes.txt", "task.text=notes.txt --set train.batch=1 --set task.window=16"))
    assert "its zeros are kept" in done.stderr
    exec(*guide("sparse-training", "python"), names := {})
    assert (names["model"][2].weight == 0).float().mean() > 0.95


def test_the_post_training_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*guide("vlm", "python"), {})
    (tmp_path / "a.png").symlink_to(tmp_path / "runs/short/answers/0.png")
    (tmp_path / "run.toml").write_text(*guide("vlm", "toml"))
    for stage, line in zip(("sft", "dpo", "grpo"), guide("conversations", "json")[0].splitlines(), strict=True):
        (tmp_path / "chats.jsonl").write_text(f"{line}\n{line}")
        own = {"model.from": "runs/short", "task.image_size": 64, "train.steps": 1, "task.stage": stage}
        own |= {"task.allow_overlap": True}
        own |= {"task.reward": "click"} if stage == "grpo" else {}
        assert palmette.train("run.toml", stage, settings=own)["step"] == 1


def test_the_caching_examples_run(shell, tmp_path):
    shell("".join(guide("caching", "sh") + guide("task-systems", "sh")))
    exec(*guide("caching", "python"), names := {})
    assert names["cache"]["not"] == "NOT" and (tmp_path / "misses.html").exists()


def test_the_cpp_examples_are_from_the_project_that_is_built():
    lines = {line for path in (ROOT / "examples" / "cmake").iterdir() for line in path.read_text().splitlines()}
    assert set("".join(guide("cpp", "cpp") + guide("cpp", "cmake")).splitlines()) <= lines


def test_the_reference_is_what_the_registries_give():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run ./run exec python tools/reference.py"


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links_of(page):
    """The files and anchors within the project to which a page links."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_every_link_leads_somewhere():
    broken = [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_tutorial_and_guide():
    pages = {page.resolve() for page in PAGES if page.parent.name in ("tutorials", "guides")}
    assert pages - {target for target, _ in links_of(ROOT / "README.md")} == set()


def test_every_public_name_has_a_docstring():
    public = [
        getattr(module, name) for module in (palmette, palmette.optim, palmette.distributed) for name in module.__all__
    ]
    assert [thing for thing in public if not thing.__doc__] == []


def test_every_option_that_the_docs_name_exists():
    options = {method["name"]: method["options"] for method in palmette.methods()}
    text = "".join(page.read_text() for page in PAGES)
    named = re.findall(rf"\b({'|'.join(options)})\.(?!cpp\b|h\b|md\b)([a-z0-9_]+)\b", text)
    assert named and [(method, option) for method, option in named if option not in options[method]] == []
