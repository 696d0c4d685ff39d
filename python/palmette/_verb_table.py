"""The signature, docstring and result type of each verb's function, from the engine's tables.

The build also reads this module to write the stubs, so it does not import torch.
"""

import inspect
from dataclasses import dataclass
from typing import Any

from . import _core

_PATH = "str | os.PathLike[str]"
_ANNOTATIONS = {
    "flag": "bool",
    "switch": "bool",
    "integer": "int",
    "seed": "int",
    "real": "float",
    "text": "str",
    "name": "int | str",
    "path": _PATH,
    "integers": "int | Sequence[int]",
    "texts": "str | Sequence[str]",
    "names": "int | str | Iterable[int | str]",
    "paths": f"{_PATH} | Sequence[{_PATH}]",
    "settings": "Mapping[str, object]",
    "array": "Any",
    "json": "Any",
    "reward": "Callable[[str, dict[str, Any]], float]",
}
# The arguments that follow from a verb's traits, each with its trait, its annotation and its meaning.
_COMMON = {
    "group": (
        "on_ranks",
        "torch.distributed.ProcessGroup",
        "The ranks that work together, which must all make the call [those of torch.distributed, once it is set up]",
    ),
    "on_text": ("streams", "Callable[[str], object]", "Gets a single prompt's text as it is written"),
    "threads": ("is_job", "int", "CPU threads, for this call alone [torch's]"),
    "progress": ("is_job", "bool", "Whether to show a bar [in a notebook and on a terminal]"),
}


class Annotation(str):
    """An annotation that a signature prints as it stands."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Verb:
    """One entry of _core.verbs()."""

    name: str
    function: str
    summary: str
    details: str
    is_job: bool
    on_ranks: bool
    streams: bool
    returns: str
    fields: list[dict[str, str]]
    results: list[tuple[str, str, bool]]

    @property
    def python_fields(self) -> list[dict[str, str]]:
        return [field for field in self.fields if field["front_end"] != "command"]

    @property
    def common(self) -> dict[str, tuple[str, str]]:
        return {name: (kind, meaning) for name, (trait, kind, meaning) in _COMMON.items() if getattr(self, trait)}

    @property
    def result_type(self) -> str:
        own = self.function.title().replace("_", "") + "Result"
        return {"json": own, "columns": "dict[str, Any]", "report": "Path"}[self.returns]

    def signature(self) -> inspect.Signature:
        parameters = sorted(map(_parameter_of, self.python_fields), key=lambda parameter: parameter.kind)
        parameters += [_keyword(name, kind) for name, (kind, _) in self.common.items()]
        return inspect.Signature(parameters, return_annotation=Annotation(self.result_type))

    def docstring(self) -> str:
        meanings = {field["name"]: field["help"] for field in self.python_fields}
        meanings |= {name: meaning for name, (_, meaning) in self.common.items()}
        returned = "It returns what `--json` prints. " if self.returns == "json" and not self.details else ""
        return "\n".join(
            [
                f"`palmette {self.name}`: {self.summary[0].lower()}{self.summary[1:]}.\n",
                f"{returned}{self.details}".strip(),
                "Bad input raises ValueError, and a failed run RuntimeError. None is the default in brackets.\n",
                *(f"{name}: {meaning}" for name, meaning in meanings.items()),
            ]
        )


def _keyword(name: str, annotation: str, default: Any = None) -> inspect.Parameter:
    annotation += " | None" if default is None else ""
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotation(annotation))


def _parameter_of(field: dict[str, str]) -> inspect.Parameter:
    parameter = _keyword(field["name"], _ANNOTATIONS[field["type"]], False if field["type"] == "flag" else None)
    if field["need"] == "each":
        return inspect.Parameter(field["name"], parameter.VAR_POSITIONAL, annotation=Annotation(_PATH))
    if field["need"] == "required":
        return parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD, default=parameter.empty)
    return parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD) if field["need"] == "leading" else parameter


VERBS = [Verb(**entry) for entry in _core.verbs()]
