"""The base of the methods that evaluate the model themselves: torch.optim.Optimizers whose step needs a closure."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _core
from .._arguments import as_text, require_options
from ._hierarchies import DerivedLevel, derived_levels
from ._registry import METHODS, Method
from ._roles import is_stack_by_name, module_behind, role_by_name, roles_in, stacks_in

_Losses = Mapping[Any, Tensor | None] | list[Tensor]
Closure = Callable[[], Tensor | tuple[Tensor, Tensor] | _Losses]
_Sides = tuple[float | Tensor | None, float | Tensor | None]


@dataclass(frozen=True)
class Level:
    """A level below another, whose variables are its `params`' entries, one tensor after another.

    Without `params` or a `prolongation` it has the variables of the level above, and a cheaper closure. With only a
    `prolongation` [variables above, variables] it is the loss above on that matrix's range, and has no closure.
    `cost` is that of a gradient, in finest ones; by default its share of their variables.
    """

    params: nn.Module | Sequence[Tensor] = ()
    prolongation: Tensor | None = None
    restriction: Tensor | None = None
    cost: float = 0


class _Solver(torch.optim.Optimizer):  # type: ignore[misc]
    """Runs the subclass's `method` on all the parameters as one vector."""

    _method: ClassVar[str]

    def __init_subclass__(cls, method: str = "", **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if method:
            cls._method = method

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        *,
        iterations: int = 1,
        bounds: _Sides | Mapping[Tensor, _Sides] | None = None,
        coarse: Sequence[Level] = (),
        smoother_options: Mapping[str, object] | None = None,
        base_options: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        """Each step takes up to `iterations`. `bounds` is (lower, upper), or a dict of those by parameter."""
        require_options(type(self).__name__, options, METHODS[self._method].defaults)
        self._options = own = METHODS[self._method].defaults | options
        inner = METHODS.get((own.get("smoother") or own.get("base", "")).strip().lower())
        stepping: dict[str, Any] = inner.defaults | dict(smoother_options or base_options or {}) if inner else own
        self._has_rate, self._rate = "lr" in stepping, float(stepping.get("lr", 1)) or 1.0
        self._iterations = iterations
        model = module_behind(params)
        super().__init__(params.named_parameters() if isinstance(params, nn.Module) else params, {"lr": self._rate})
        group = self.param_groups[0]
        trained = [p for p in group["params"] if p.requires_grad]
        names = [
            name for name, p in zip(group.get("param_names", []), group["params"], strict=False) if p.requires_grad
        ]
        levels = [(_trained(level.params), level.prolongation, level.restriction, level.cost) for level in coarse]
        self._derived = _levels_from(model, options, bool(coarse))
        if self._derived:
            levels = [(level.parameters, *level.transfer, 0) for level in self._derived]
            del options["hierarchy"]
        lists = {key: "\n".join(map(str, value)) for key, value in options.items() if isinstance(value, list | tuple)}
        settings = as_text(options | lists | {"smoother": smoother_options or {}, "base": base_options or {}})
        settings |= {key: options[key] for key in ("smoother", "base") if key in options}
        lower, upper = _flat_bounds(bounds, trained)
        roles = _roles_for(inner, model, trained, names)
        method = self._method
        self._unrecorded = inner.unrecorded if inner else {}
        self._recorded = {key: stepping[key] for key in self._unrecorded}
        section = "smoother" if "smoother" in own else "base"
        self._make: Callable[[dict[str, Any]], _core.Minimizer] = lambda changed: _core.Minimizer(
            trained, method, settings | as_text({section: changed}), names, lower, upper, levels, roles
        )
        self._native = self._make({})
        self.gradient_norm = math.nan
        self.stalled = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups or param_group.keys() - {"params"}:
            raise ValueError(f"{type(self).__name__} works on all its parameters at once, so it takes no groups")
        super().add_param_group(param_group)

    def step(self, closure: Closure, *coarse: Closure, jacobian: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Returns the loss where the step started. If it raises, the parameters are as they were.

        A closure returns the loss, after backward() or not; or residuals r, for the loss |r|^2 / 2; or outputs and
        targets; or logits and labels; or a dict or list of losses, for their sum. `coarse` has one for each level with
        a loss of its own; for AISARAH it is the loss on all the data, and for ProxyProx the proxy. `jacobian` may give
        the derivative of the residuals, outputs or logits, as [their entries, the parameters' entries].
        """
        if not all(map(callable, (closure, *coarse))):
            raise TypeError(f"{type(self).__name__}.step needs a closure that evaluates the model")
        if self._derived and coarse:
            raise ValueError("the levels of a derived hierarchy run the same closure, so step takes only that one")
        coarse = coarse or tuple(partial(level.run, closure) for level in self._derived)
        functions = [partial(_evaluated, function) for function in (closure, *coarse)]
        factor = float(self.param_groups[0]["lr"]) / self._rate
        if factor != 1 and not self._has_rate:
            raise ValueError(f"{type(self).__name__} finds its own step, so a changed 'lr' would have no effect")
        loss, self.gradient_norm, self.stalled = self._native.step(functions, jacobian, self._iterations, factor)
        return None if loss is None else torch.tensor(loss, dtype=torch.float64)

    def counters(self) -> dict[str, float]:
        """Evaluations so far, `work` in finest gradients, and the visits that each level admitted and refused."""
        return self._native.counters()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()
        return state | {"state": {0: self._native.state()}, "method": self._method, "inner": self._recorded}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("method") != self._method:
            raise ValueError(f"this is not a state_dict of palmette.optim.{type(self).__name__}")
        if len(state_dict["param_groups"][0]["params"]) != len(self.param_groups[0]["params"]):
            raise ValueError("the state_dict is of another number of parameters")
        if (recorded := self._unrecorded | state_dict.get("inner", {})) != self._recorded:
            self._native, self._recorded = self._make(recorded), recorded
        self._native.restore(state_dict["state"][0])
        super().load_state_dict(state_dict | {"state": {}})

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} cannot be pickled or copied. Save its state_dict().")


def _levels_from(model: nn.Module | None, options: dict[str, Any], are_given: bool) -> list[DerivedLevel]:
    """The levels that the option `hierarchy` asks of a module. The engine itself knows "layers"."""
    named = options.get("hierarchy") or "layers"
    kinds = [str(kind).strip().lower() for kind in ([named] if isinstance(named, str) else named)]
    if kinds == ["layers"] or are_given:
        return []
    if kinds not in (["depth"], ["width"]):
        raise ValueError(f"a module's hierarchy is one of depth, width and layers, not {named!r}. Or give `coarse`.")
    if kinds == ["width"] and options.get("start_cycles"):
        raise ValueError("start_cycles would leave the two halves of each neuron equal, so 'width' takes none")
    return derived_levels(model, kinds[0])


def _roles_for(inner: Method | None, model: nn.Module | None, parameters: list[Tensor], names: list[str]) -> list[str]:
    """The roles that an inner update rule gets. What it would misread is refused."""
    named = list(zip(names, parameters, strict=False))
    if model is None:
        roles = [role_by_name(name, p) for name, p in named]
        stacked = any(is_stack_by_name(name, p) for name, p in named)
    else:
        known = roles_in(model)
        roles, stacked = [known[p][1] for p in parameters], not stacks_in(model).isdisjoint(parameters)
    if inner and inner.needs_roles and not roles:
        raise ValueError(f"{inner.name} cannot tell hidden matrices from embeddings without names. Pass the module.")
    if inner and inner.needs_matrices and stacked:
        raise ValueError(
            f"within a solver, {inner.name} takes no stacked experts. Choose an inner method such as adamw."
        )
    return roles


def _trained(params: nn.Module | Sequence[Tensor]) -> list[Tensor]:
    return [p for p in (params.parameters() if isinstance(params, nn.Module) else params) if p.requires_grad]


def _evaluated(closure: Closure) -> tuple[Tensor | None, Tensor | None, list[tuple[str, Tensor | None]]]:
    found = closure()
    if isinstance(found, Tensor):
        return found, None, []
    if isinstance(found, tuple | list) and all(isinstance(x, Tensor) for x in found):
        if len(found) == 2 and found[0].dim() > 0:
            return found[0], found[1], []
        found = dict(enumerate(found))
    if isinstance(found, Mapping):
        for name, loss in found.items():
            if loss is not None and not isinstance(loss, Tensor):
                raise TypeError(f"the loss '{name}' is a {type(loss).__name__}, not a tensor or None")
        return None, None, [(str(name), loss) for name, loss in found.items()]
    raise TypeError(f"a closure must return a tensor, a pair of them or a dict of losses, not {type(found).__name__}")


def _flat_bounds(bounds: _Sides | Mapping[Tensor, _Sides] | None, parameters: list[Tensor]) -> list[Tensor | None]:
    if bounds is None or not parameters:
        return [None, None]
    table = bounds if isinstance(bounds, Mapping) else dict.fromkeys(parameters, bounds)
    if table.keys() - set(parameters):
        raise ValueError("a key of bounds is not one of the parameters that are trained")

    def side(p: Tensor, which: int) -> Tensor:
        given = table.get(p, (None, None))[which]
        value = torch.as_tensor(
            (-math.inf, math.inf)[which] if given is None else given, dtype=p.dtype, device=p.device
        )
        try:
            return value.expand_as(p).flatten()
        except RuntimeError:
            raise ValueError(
                f"a bound of shape {list(value.shape)} does not fit a parameter of {list(p.shape)}"
            ) from None

    return [torch.cat([side(p, which) for p in parameters]) for which in (0, 1)]
