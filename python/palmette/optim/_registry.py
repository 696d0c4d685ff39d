"""The optimizers and solvers of the C++ registry, as Python sees them: class names, typed keywords and docstrings.

It imports no torch, because the build reads it to write the stubs.
"""

import inspect
import keyword
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from .. import _core

_INNER_KEYS = ("base", "smoother")  # The options that name another method.


@dataclass(frozen=True)
class Option:
    """A method's option. Its default gives its type."""

    name: str
    default: Any
    help: str
    choices: Sequence[str] = ()
    unrecorded: Any = None  # What a state that does not record it goes on with, if that is not the default.


@dataclass(frozen=True)
class Method:
    """An optimizer or a solver. The last three fields are the engine's OptimizerTraits."""

    name: str
    class_name: str
    is_solver: bool
    summary: str
    paper: str
    evidence: str
    options: Sequence[Option]
    needs_roles: bool
    needs_matrices: bool
    decays_vectors: bool

    @property
    def base_name(self) -> str:
        """The class of _classes.py that this one derives from."""
        if self.is_solver:
            return "_BatchSolver" if "batch" in self.defaults else "_Solver"
        return "_RiemannianAdam" if self.name == "riemannian-adam" else "_Optimizer"

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The engine's defaults, by the engine's names."""
        return {option.name: option.default for option in self.options}

    @cached_property
    def unrecorded(self) -> dict[str, Any]:
        """The values with which a state that lacks these options goes on."""
        return {option.name: option.unrecorded for option in self.options if option.unrecorded is not None}

    @cached_property
    def keywords(self) -> list[Option]:
        """The options as the class takes them. An optimizer's follow torch.optim, which has the pair `betas`."""
        options = {option.name: option for option in self.options}
        if self.decays_vectors:
            options["decay_vectors"] = replace(options["decay_vectors"], default=True)
        if not self.is_solver and options.keys() >= {"beta1", "beta2"}:
            first, second = options.pop("beta1"), options.pop("beta2")
            help = f"The pair of beta1 and beta2. beta1: {first.help} beta2: {second.help}"
            options["betas"] = Option("betas", (first.default, second.default), help)
        return list(options.values())

    def type_of(self, option: Option) -> Any:
        """The annotation of a keyword. A solver's free text may also be a number or a list."""
        if option.choices:
            return Literal[tuple(option.choices)]
        if isinstance(option.default, tuple):
            return tuple[float, float]
        if isinstance(option.default, str) and self.is_solver and option.name not in _INNER_KEYS:
            return str | float | Sequence[str | float]
        return type(option.default)

    def signature(self, common: inspect.Signature) -> inspect.Signature:
        """The constructor's signature: that which its family has in common, with the options in place of `**`."""
        parameters = dict(common.parameters)
        _, rest = parameters.popitem()
        spelt = [option for option in self.keywords if not keyword.iskeyword(option.name)]
        for option in spelt:
            own = inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, annotation=self.type_of(option))
            parameters[option.name] = parameters.get(option.name, own).replace(default=option.default)
        if len(spelt) < len(self.keywords):  # A name such as "lambda" can only be passed in a dict.
            parameters[rest.name] = rest
        return common.replace(parameters=list(parameters.values()))

    def docstring(self) -> str:
        """The summary, the source and the evidence, and then each keyword with its type, default and meaning."""
        parts = [self.summary, textwrap.fill(f"{self.paper.rstrip('.')}. {self.evidence}", 100)]
        lines = [
            f"    {option.name} ({annotation_text(self.type_of(option))}, default {option.default!r}): {option.help}"
            for option in self.keywords
        ]
        return "\n\n".join([*parts, "\n".join(["Options:", *lines])] if lines else parts)


def annotation_text(annotation: Any) -> str:
    return inspect.formatannotation(annotation).replace("collections.abc.", "")


def _method_from(fields: dict[str, Any]) -> Method:
    class_name = fields["class_name"] or "".join(word.capitalize() for word in fields["name"].split("-"))
    return replace(Method(**fields), class_name=class_name, options=[Option(*parts) for parts in fields["options"]])


METHODS = {fields["name"]: _method_from(fields) for fields in _core.training_methods()}
