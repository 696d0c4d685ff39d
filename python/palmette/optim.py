"""The registry's optimizers as torch.optim.Optimizers."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from . import _core
from ._roles import role_by_name, roles_in

__all__ = [
    "SGD",
    "SOAP",
    "Adagrad",
    "AdamSN",
    "AdamSNSM",
    "AdamW",
    "DoG",
    "LDoG",
    "Muon",
    "NorMuon",
    "RMSprop",
    "Scion",
    "Shampoo",
]

_METHODS = {method["name"]: method for method in _core.methods() if method["family"] == "optimizer"}
_Group = dict[str, Any]


@dataclass
class _Engine:
    """A group's native optimizer, and what it was made from."""

    native: _core.Optimizer
    options: list[Any]
    parameters: list[torch.Tensor]
    frozen: list[torch.Tensor]


class _Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    _method: ClassVar[str]
    _declared: ClassVar[dict[str, Any]]
    _routed: ClassVar[bool]

    def __init_subclass__(cls, method: str = "", like_torch: bool = False, routed: bool = False, **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if not method:
            return
        info = _METHODS[method]
        declared = dict(info["options"], **({"decay_vectors": True} if like_torch else {}))
        if "beta1" in declared:
            declared["betas"] = (declared.pop("beta1"), declared.pop("beta2"))
        cls._method, cls._declared, cls._routed = method, declared, routed
        options = ", ".join(f"{key}={value!r}" for key, value in declared.items())
        cls.__doc__ = (
            f"{info['summary']}\n\n{info['paper']}\n\nOptions, which `palmette methods {method}` explains: {options}"
        )

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        lr: float | None = None,
        *,
        model: torch.nn.Module | None = None,
        **options: Any,
    ) -> None:
        """`params` is a module, or what torch's optimizers take. With the latter, `model` tells the roles."""
        for key in options.keys() - self._declared.keys():
            nearest = difflib.get_close_matches(key, self._declared, 1, 0)[0]
            raise TypeError(f"{type(self).__name__} has no option '{key}'. Did you mean '{nearest}'?")
        if isinstance(params, torch.nn.Module):
            model, params = model or params, params.named_parameters()
        self._known = roles_in(model) if model is not None else {}
        self._engines: dict[int, _Engine] = {}
        super().__init__(params, self._declared | options | ({} if lr is None else {"lr": lr}))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._known = getattr(self, "_known", {})
        self._engines = {}

    def __getstate__(self) -> dict[str, Any]:
        self._publish()
        state: dict[str, Any] = super().__getstate__()
        return state

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        index, parameters = len(self.param_groups), group["params"]
        given = group.get("param_names") or [""] * len(parameters)
        found = [self._known.get(p) or (name, role_by_name(name, p)) for name, p in zip(given, parameters, strict=True)]
        group["labels"] = [name or f"parameter {i} of group {index}" for i, (name, _) in enumerate(found)]
        group["roles"] = [group.get("role") or role for _, role in found]
        group["base_lr"] = float(group["lr"]) or self._declared["lr"]
        if not float(group["lr"]) >= 0:
            raise ValueError(f"{self._method}.lr: {group['lr']} is not a rate")
        self._native(group, parameters, "meta")  # Refuses bad options and parameters now.
        self.param_groups.append(group)
        if self._routed and "role" not in group and any(not name and role == "hidden" for name, role in found):
            warnings.warn(
                f"{type(self).__name__} got parameters without names, so it takes every matrix for a hidden one, "
                "embeddings and the head too. Pass the module, its named_parameters(), or model=.",
                stacklevel=4,
            )

    def routing(self) -> dict[str, str]:
        """The role, rule and present rate of each parameter."""
        table = {}
        for group in self.param_groups:
            for label, p in zip(group["labels"], group["params"], strict=True):
                ((role, rule, rate),) = self._native(group, [p], "meta").routes()
                table[label] = f"{role}: {rule} at {rate * self._factor(group):.3g}"
        return table

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engines = [
            self._ready(index, group) for index, group in enumerate(self.param_groups)
        ]  # Checks all before any moves.
        for engine, group in zip(engines, self.param_groups, strict=True):
            engine.native.step_on_grads(self._factor(group))
        return loss

    def state_dict(self) -> dict[str, Any]:
        self._publish()
        state: dict[str, Any] = super().state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it keeps the state's types. If it raises, nothing has changed."""
        self._publish()
        before = {"state": self.state, "param_groups": self.param_groups}
        try:
            for saved in state_dict["param_groups"]:
                for key in sorted({*self._declared, "roles"} - saved.keys()):
                    raise ValueError(
                        f"this is not a state_dict of palmette.optim.{type(self).__name__}: it lacks '{key}'"
                    )
            super().load_state_dict({**state_dict, "state": {}})
            for index, (group, saved) in enumerate(zip(self.param_groups, state_dict["param_groups"], strict=True)):
                kept = {
                    p: state_dict["state"].get(number)
                    for p, number in zip(group["params"], saved["params"], strict=True)
                }
                self.state.update({p: dict(slots) for p, slots in kept.items() if slots})
                if any(kept.values()):
                    self._ready(index, group)
        except Exception:
            self.__setstate__(before)
            raise

    @staticmethod
    def _factor(group: _Group) -> float:
        factor: float = float(group["lr"]) / group["base_lr"]
        return factor

    def _options(self, group: _Group) -> list[Any]:
        return [group["base_lr" if key == "lr" else key] for key in self._declared]

    def _settings(self, group: _Group) -> dict[str, str]:
        """Only what differs from the method's defaults, since it refuses an option that would have no effect."""
        values = dict(zip(self._declared, self._options(group), strict=True))
        if "betas" in values:
            values["beta1"], values["beta2"] = values.pop("betas")
        defaults = _METHODS[self._method]["options"]
        return {key: str(value) for key, value in values.items() if value != defaults[key]}

    def _native(self, group: _Group, parameters: Sequence[torch.Tensor], device: str | None = None) -> _core.Optimizer:
        wanted, named = set(parameters), []
        for label, p, role in zip(group["labels"], group["params"], group["roles"], strict=True):
            if p not in wanted:
                continue
            if type(p.data) is not torch.Tensor or p.layout != torch.strided:
                raise ValueError(
                    f"'{label}' is a {type(p.data).__name__} with layout {p.layout}, not a plain dense tensor"
                )
            named.append((label, p if device is None else torch.empty_like(p, device=device), role))
        return _core.Optimizer(self._method, self._settings(group), [entry for entry in named if entry[1].numel()])

    def _ready(self, index: int, group: _Group) -> _Engine:
        """Engines are made at the first step, and again if parameters have moved or thawed since."""
        engine = self._engines.get(index)
        if engine is None or not engine.native.check() or any(p.grad is not None for p in engine.frozen):
            self._publish()
            engine = self._engines[index] = self._engine(group)
            self._publish()
            engine.native.check()
        if (options := self._options(group)) != engine.options:
            engine.native.retune(self._settings(group))
            engine.options = options
        return engine

    def _engine(self, group: _Group) -> _Engine:
        present = [p for p in group["params"] if p.numel()]
        active = {p: p.requires_grad or p.grad is not None or bool(self.state.get(p)) for p in present}
        parameters = [p for p in present if active[p]]
        native = self._native(group, parameters)
        labels = dict(zip(group["params"], group["labels"], strict=True))
        for p, slots in zip(parameters, native.slots(), strict=True):
            if saved := self.state.get(p):
                _restore(slots, saved, labels[p])
        return _Engine(native, self._options(group), parameters, [p for p in present if not active[p]])

    def _publish(self) -> None:
        """Shows the native tensors in `state`, once any background work on them is done."""
        for engine in self._engines.values():
            self.state.update(zip(engine.parameters, engine.native.slots(), strict=True))


def _restore(slots: Mapping[str, torch.Tensor], saved: Mapping[str, Any], label: str) -> None:
    for key, tensor in slots.items():
        if key == "master" and key not in saved:  # The weights were wider then.
            continue
        if not isinstance(saved.get(key), torch.Tensor) or saved[key].shape != tensor.shape:
            raise ValueError(f"the state of '{label}' has no '{key}' of shape {list(tensor.shape)}")
        tensor.copy_(saved[key])


class SGD(_Optimizer, method="sgd", like_torch=True): ...


class Adagrad(_Optimizer, method="adagrad", like_torch=True): ...


class RMSprop(_Optimizer, method="rmsprop", like_torch=True): ...


class AdamW(_Optimizer, method="adamw", like_torch=True): ...


class Muon(_Optimizer, method="muon", routed=True): ...


class NorMuon(_Optimizer, method="normuon", routed=True): ...


class Scion(_Optimizer, method="scion", routed=True): ...


class Shampoo(_Optimizer, method="shampoo"): ...


class SOAP(_Optimizer, method="soap"): ...


class AdamSN(_Optimizer, method="adam-sn", routed=True): ...


class AdamSNSM(_Optimizer, method="adam-snsm", routed=True): ...


class DoG(_Optimizer, method="dog"): ...


class LDoG(_Optimizer, method="ldog"): ...
