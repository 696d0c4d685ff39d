"""Starts the installed command. It stands outside the package, which would import torch for nothing."""

import os
import sys
from importlib import metadata, util
from pathlib import Path

PACKAGE = Path(__file__).with_name("palmette")


def torch_mismatch(version: str) -> str | None:
    """What to tell a user who has this version of torch, unless the build can run on it."""
    built = (PACKAGE / "torch-version.txt").read_text().strip()
    if version.split(".")[:2] == built.split("."):
        return None
    return (
        f"Palmette was built with torch {built}, but torch {version} is installed. Either build it again from its "
        f"source, with `pip install --no-cache-dir --force-reinstall --no-deps SOURCE`, or run "
        f"`pip install 'torch=={built}.*'`."
    )


def libraries_elsewhere() -> list[str]:
    """The folders of torch's and Arrow's libraries, if those packages are not where the command looks: beside it."""
    folders = []
    for name, within in (("torch", "lib"), ("pyarrow", "")):
        if (spec := util.find_spec(name)) and spec.origin and not PACKAGE.with_name(name).exists():
            folders.append(str(Path(spec.origin).parent / within))
    return folders


def main() -> None:
    try:
        problem = torch_mismatch(metadata.version("torch"))
    except metadata.PackageNotFoundError:
        problem = "Palmette needs torch. Install Palmette again, without --no-deps."
    if problem:
        sys.exit(f"error: {problem}")
    # Only the self-contained wheel needs this. A build from source has the paths of its own machine.
    if PACKAGE.with_name("palmette.libs").exists() and (elsewhere := libraries_elsewhere()):
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *elsewhere]))
    os.execv(PACKAGE / "bin" / "palmette", ["palmette", *sys.argv[1:]])
