"""Writes the types of the optimizers and the verbs from their registries. The build runs: write_stubs.py PACKAGE_FOLDER

It loads the extension module alone. Importing torch would take seconds, and an isolated build may not see it.
"""

import ast
import importlib
import inspect
import sys
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

PREAMBLE = '''\
"""The registry's optimizers and solvers as torch.optim.Optimizers. The build writes this file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._classes import _BatchSolver, _RiemannianAdam
from ._optimizer import _Optimizer
from ._solvers import Level as Level
from ._solvers import _Sides, _Solver
'''


VERBS_PREAMBLE = '''\
"""The command's verbs as functions. The build writes this file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
'''


class Source(str):
    """Text that a signature prints as it stands."""

    def __repr__(self) -> str:
        return str(self)


def load_registry(package: Path) -> ModuleType:
    """Imports palmette.optim._registry below empty packages, so that neither __init__.py runs."""
    for name, folder in (("palmette", package), ("palmette.optim", package / "optim")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module("palmette.optim._registry")


def common_signature(path: Path) -> inspect.Signature:
    """The signature of the one constructor in a source file, with its annotations and defaults as text."""
    (constructor,) = (
        node
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and node.name == "__init__"
    )
    arguments = constructor.args

    def text(node: ast.expr | None) -> Any:
        return inspect.Parameter.empty if node is None else Source(ast.unparse(node))

    required = [None] * (len(arguments.args) - len(arguments.defaults))
    groups = [
        (inspect.Parameter.POSITIONAL_OR_KEYWORD, arguments.args, [*required, *arguments.defaults]),
        (inspect.Parameter.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
    ]
    parameters = [
        inspect.Parameter(argument.arg, kind, default=text(default), annotation=text(argument.annotation))
        for kind, members, defaults in groups
        for argument, default in zip(members, defaults, strict=True)
    ]
    rest = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD, annotation=Source("Any"))
    return inspect.Signature([*parameters, rest], return_annotation=None)


def class_stub(method: Any, common: inspect.Signature) -> str:
    docstring = method.docstring().replace("\\", "\\\\").replace('"""', "'''")
    constructor = f"def __init__{method.signature(common)}: ...".replace("collections.abc.", "")
    body = textwrap.indent(f'"""{docstring}\n"""\n\n{constructor}', "    ")
    return f"class {method.class_name}({method.base_name}):\n{body}\n"


def verb_stub(verb: Any) -> str:
    """A verb's function, after the type of its result."""
    docstring = textwrap.indent(f'"""{verb.docstring()}\n"""', "    ")
    function = f"def {verb.function}{verb.signature()}:\n{docstring}\n"
    fields = [f"    {name}: {kind if always else f'NotRequired[{kind}]'}\n" for name, kind, always in verb.results]
    fields = fields or ["    ...\n"]
    return (
        f"class {verb.result_type}(TypedDict):\n{''.join(fields)}\n{function}" if verb.returns == "json" else function
    )


def main(package: Path) -> None:
    methods = sorted(load_registry(package).METHODS.values(), key=lambda method: method.class_name)
    optimizer, solver = (common_signature(package / "optim" / name) for name in ("_optimizer.py", "_solvers.py"))
    names = sorted([*(method.class_name for method in methods), "Level"])
    classes = [class_stub(method, solver if method.is_solver else optimizer) for method in methods]
    (package / "optim" / "__init__.pyi").write_text("\n".join([PREAMBLE, f"__all__ = {names}\n", *classes]), "utf-8")
    verbs = [verb for verb in importlib.import_module("palmette._verb_table").VERBS if verb.function]
    stubs = [VERBS_PREAMBLE, f"__all__ = {[verb.function for verb in verbs]}\n", *map(verb_stub, verbs)]
    (package / "_verbs.pyi").write_text("\n".join(stubs), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
