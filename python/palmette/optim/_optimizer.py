"""The base of the optimizers that step on the parameters' gradients: torch.optim's conventions over the engine."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .. import _core
from .._arguments import require_options
from .._progress import warn
from ._dtensors import StandIn, is_dtensor, owners_of
from ._registry import METHODS
from ._roles import is_stack_by_name, module_behind, role_by_name, roles_in, stacks_in
from ._state import Edits, Watched, WatchedState, from_torch_adam, misfit, origin_of, restore_slots

_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
_Group = dict[str, Any]


@dataclass
class _Engine:
    """A group's native optimizer, and what it was made from."""

    native: _core.Optimizer
    options: list[Any]
    members: list[torch.Tensor]  # All of the group's parameters, in two parts:
    parameters: list[torch.Tensor]
    frozen: list[torch.Tensor]
    stand_ins: dict[torch.Tensor, StandIn]  # For those of the first part that are DTensors.
    shown: dict[torch.Tensor, dict[str, Any]] = field(default_factory=dict)  # Their state, as it was last shown.

    def slots(self) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
        """The native state of the parameters that this rank updates."""
        own = [p for p in self.parameters if p not in self.stand_ins or self.stand_ins[p].tensor is not None]
        return dict(zip(own, self.native.slots(), strict=True))

    def shown_state(self) -> dict[torch.Tensor, dict[str, Any]]:
        slots = self.slots()
        self.shown = {p: stand_in.shown(slots.get(p)) for p, stand_in in self.stand_ins.items()}
        return slots | self.shown

    def step(self, factor: float) -> None:
        for stand_in in self.stand_ins.values():
            stand_in.take_gradient()
        self.native.step_on_grads(factor)
        for stand_in in self.stand_ins.values():
            stand_in.give_update()


class _Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Gives each parameter group a native optimizer of the subclass's `method`."""

    _method: ClassVar[str]
    _declared: ClassVar[dict[str, Any]]
    _unrecorded: ClassVar[dict[str, Any]]
    _read_options: ClassVar[Any]
    state: dict[Any, Any]

    def __init_subclass__(cls, method: str = "", **rest: Any) -> None:
        super().__init_subclass__(**rest)
        if method:
            cls._method, cls._declared = method, {option.name: option.default for option in METHODS[method].keywords}
            cls._unrecorded = METHODS[method].unrecorded
            cls._read_options = operator.itemgetter(*("base_lr" if key == "lr" else key for key in cls._declared))

    def __init__(
        self,
        params: torch.nn.Module | Iterable[Any],
        lr: float | None = None,
        *,
        model: torch.nn.Module | None = None,
        fused: bool | None = None,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        """`params` is a module, or what torch's optimizers take. With the latter, `model` tells the roles.

        `fused` and `foreach` are taken as torch's optimizers take them. A step is fused wherever it can be.
        """
        require_options(type(self).__name__, options, self._declared)
        model = module_behind(params) if model is None else model
        if isinstance(params, torch.nn.Module):
            params = params.named_parameters()
        self._known = roles_in(model) if model is not None else {}
        self._known_stacks = stacks_in(model) if model is not None else set()
        self._engines: dict[int, _Engine] = {}  # By the id of the group.
        self._published: WatchedState | None = None
        super().__init__(params, self._declared | options | ({} if lr is None else {"lr": lr}))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._known, self._known_stacks = getattr(self, "_known", {}), getattr(self, "_known_stacks", set())
        for group in self.param_groups:
            group.update(self._unrecorded | group)
            if "stacks" not in group:
                group["stacks"] = [bool(stack) for stack in self._stacks_of(group)]
        self._engines, self._published = {}, None
        self.state = defaultdict(dict, self.state)

    def __getstate__(self) -> dict[str, Any]:
        self._publish()
        state: dict[str, Any] = super().__getstate__()
        return state

    def add_param_group(self, param_group: _Group) -> None:
        own = set(param_group) if isinstance(param_group, dict) else set()
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        if own & {"beta1", "beta2"}:
            raise ValueError("a group takes beta1 and beta2 as the pair 'betas'")
        if not float(group["lr"]) >= 0:
            raise ValueError(f"{self._method}.lr: {group['lr']} is not a rate")
        self._describe(group, len(self.param_groups))
        self._require_clear_roles(group)
        group["method"], group["base_lr"] = self._method, float(group["lr"]) or self._declared["lr"]
        routes = self._native(group, group["params"], "meta").routes()  # Refuses bad options and parameters now.
        if "adam_lr" in group.keys() - own and "lr" in own and all(rule == "adamw" for _, rule, _ in routes):
            group["adam_lr"] = group["base_lr"]  # The group's own rate would otherwise have no effect.
        self.param_groups.append(group)

    def _describe(self, group: _Group, index: int) -> None:
        """Gives a group its labels and roles, and marks its stacks of matrices."""
        parameters = group["params"]
        given = group.get("param_names", [])
        names = given if len(given) == len(parameters) else [""] * len(parameters)
        found = [self._known.get(p) or (name, role_by_name(name, p)) for name, p in zip(names, parameters, strict=True)]
        group["labels"] = [name or f"parameter {i} of group {index}" for i, (name, _) in enumerate(found)]
        group["roles"] = [group.get("role") or role for _, role in found]
        group["stacks"] = [bool(stack) for stack in self._stacks_of(group)]

    def _stacks_of(self, group: _Group) -> list[bool | None]:
        """Whether each parameter is a stack of matrices; None where that cannot be told."""

        def is_stack(label: str, p: torch.Tensor) -> bool | None:
            if group.get("stacked") is not None:
                return bool(group["stacked"]) and p.dim() >= 3
            return p in self._known_stacks if p in self._known else is_stack_by_name(label, p)

        return [is_stack(label, p) for label, p in zip(group["labels"], group["params"], strict=True)]

    def _require_clear_roles(self, group: _Group) -> None:
        who, method = type(self).__name__, METHODS[self._method]
        members = zip(group["labels"], group["params"], group["roles"], self._stacks_of(group), strict=True)
        for label, p, role, stack in members:
            named = group.get("param_names") and not label.removesuffix("weight").replace(".", "").isdigit()
            told = group.get("role") or named or p in self._known
            if method.needs_roles and role == "hidden" and not told:
                raise ValueError(
                    f"{who} got parameters without names, or with only numbers, so it cannot tell hidden matrices "
                    "from embeddings and the head. Pass the module or model=, or give the group a role: "
                    '{"params": ..., "role": "hidden"}.'
                )
            if method.needs_matrices and stack is None:
                raise ValueError(
                    f"{who} cannot tell whether '{label}', of shape {list(p.shape)}, is a stack of matrices or a "
                    'filter. Pass the module or model=, or give its group "stacked": True or False.'
                )

    def routing(self) -> dict[str, str]:
        """The role, rule and present rate of each parameter."""
        table = {}
        for group in self.param_groups:
            for label, p in zip(group["labels"], group["params"], strict=True):
                for role, rule, rate in self._native(group, [p], "meta").routes():
                    table[label] = f"{role}: {rule} at {rate * self._factor(group):.3g}"
        return table

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Torch's wrapper takes as long as a step on many small tensors, so it is left out when nothing watches."""
        hooks = (self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks, *_GLOBAL_HOOKS)
        if any(hooks) or torch.autograd._profiler_enabled():
            return self._watched_step(closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = self.param_groups
        for engine, group in zip(self._ready(groups), groups, strict=True):  # All are checked before any moves.
            engine.step(self._factor(group))
        return loss

    step.hooked = True  # type: ignore[attr-defined]
    _watched_step = torch.optim.Optimizer.profile_hook_step(_step)

    def state_dict(self) -> dict[str, Any]:
        self._publish()
        state: dict[str, Any] = super().state_dict()
        return state | {"state": {number: dict(slots) for number, slots in state["state"].items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, it keeps the state's types. If it raises, nothing has changed."""
        self._publish()
        before = {"state": self.state, "param_groups": self.param_groups}
        given: dict[str, Any] = {}

        def take(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            loaded = from_torch_adam(loaded, self.param_groups)
            groups = loaded.get("param_groups") if "state" in loaded else None
            if not groups or any(group.get("method") != self._method for group in groups):
                raise ValueError(
                    f"this is not a state_dict of palmette.optim.{type(self).__name__}: {origin_of(loaded)}"
                )
            given.update(loaded)
            return loaded | {"state": {}}

        def restore(_: object) -> None:
            for group, saved in zip(self.param_groups, given["param_groups"], strict=True):
                kept = zip(group["params"], map(given["state"].get, saved["params"]), strict=True)
                self.state.update({p: dict(slots) for p, slots in kept if slots})
            self._ready([group for group in self.param_groups if any(p in self.state for p in group["params"])])

        # These run after the user's own hooks on the way in, and before them on the way out.
        with self.register_load_state_dict_pre_hook(take), self.register_load_state_dict_post_hook(restore, True):
            try:
                super().load_state_dict(state_dict)
            except Exception:
                self.__setstate__(before)
                raise

    @staticmethod
    def _factor(group: _Group) -> float:
        factor: float = float(group["lr"]) / group["base_lr"]
        return factor

    def _options(self, group: _Group) -> list[Any]:
        return [*self._read_options(group)]

    def _settings(self, group: _Group) -> dict[str, str]:
        """Only what differs from the method's defaults, since it refuses an option that would have no effect."""
        values = dict(zip(self._declared, self._options(group), strict=True))
        if "betas" in values:
            values["beta1"], values["beta2"] = values.pop("betas")
        defaults = METHODS[self._method].defaults
        return {key: str(value) for key, value in values.items() if value != defaults[key]}

    def _native(
        self,
        group: _Group,
        parameters: Sequence[torch.Tensor],
        device: str | None = None,
        stand_ins: Mapping[torch.Tensor, StandIn] | None = None,
    ) -> _core.Optimizer:
        wanted, named = set(parameters), []
        stacks = set(compress(group["labels"], group["stacks"]))
        for label, p, role in zip(group["labels"], group["params"], group["roles"], strict=True):
            if p not in wanted or not (p.is_floating_point() or p.requires_grad):
                continue
            if is_dtensor(p):
                plain = stand_ins[p].tensor if stand_ins else torch.empty(p.shape, dtype=p.dtype, device=device)
                named += [] if plain is None else [(label, plain, role)]
                continue
            if type(p.data) is not torch.Tensor or p.layout != torch.strided:
                raise ValueError(
                    f"'{label}' is a {type(p.data).__name__} with layout {p.layout}, not a plain dense tensor"
                )
            named.append((label, p if device is None else torch.empty_like(p, device=device), role))
        return _core.Optimizer(
            self._method, self._settings(group), [entry for entry in named if entry[1].numel()], stacks
        )

    def _ready(self, groups: Sequence[_Group]) -> list[_Engine]:
        """Engines are made at the first step, and again if a group, its parameters or their state have changed."""
        if self._is_edited() or not all(map(self._is_current, groups)):
            self._publish()
            for index, group in enumerate(groups):
                if not self._is_current(group):
                    self._engines[id(group)] = self._engine(group, index)
                    self._engines[id(group)].native.check()
            self._publish()
        engines = [self._engines[id(group)] for group in groups]
        for engine, group in zip(engines, groups, strict=True):
            if (options := self._options(group)) != engine.options:
                engine.native.retune(self._settings(group))
                engine.options = options
        return engines

    def _is_current(self, group: _Group) -> bool:
        engine = self._engines.get(id(group))
        if engine is None or not _core.same_items(engine.members, group["params"]) or not engine.native.check():
            return False
        if not all(stand_in.is_current() for stand_in in engine.stand_ins.values()):
            return False
        return not engine.frozen or all(p.grad is None for p in engine.frozen)

    def _engine(self, group: _Group, index: int) -> _Engine:
        old = self._engines.get(id(group))
        if len(group["labels"]) != len(group["params"]) or (old and not _core.same_items(old.members, group["params"])):
            self._describe(group, index)
        present = [p for p in group["params"] if p.numel() and (p.is_floating_point() or p.requires_grad)]
        active = {p: p.requires_grad or p.grad is not None or bool(self.state.get(p)) for p in present}
        parameters = [p for p in present if active[p]]
        stand_ins = self._stand_ins(group, [p for p in parameters if is_dtensor(p)])
        native = self._native(group, parameters, stand_ins=stand_ins)
        frozen = [p for p in present if not active[p]]
        engine = _Engine(native, self._options(group), list(group["params"]), parameters, frozen, stand_ins)
        labels = dict(zip(group["params"], group["labels"], strict=True))
        parts = {p: stand_in.own_part(self.state.get(p) or {}) for p, stand_in in stand_ins.items()}
        for p, slots in engine.slots().items():
            saved = parts.get(p, self.state.get(p))
            if saved and misfit(slots, saved) and self._is_state_of_filter(group, p, saved):
                warn(f"the saved state of '{labels[p]}' took that stack of matrices for one filter, so it starts anew")
                slots = {key: tensor for key, tensor in slots.items() if key == "master"}
            if saved:
                restore_slots(slots, saved, labels[p])
        return engine

    def _stand_ins(self, group: _Group, sharded: list[torch.Tensor]) -> dict[torch.Tensor, StandIn]:
        if not sharded:
            return {}
        shapes = self._native(group, sharded, "meta")
        owners = owners_of(sharded, None if shapes.is_joint() else shapes.costs())
        return {p: StandIn(p, owner) for p, owner in zip(sharded, owners, strict=True)}

    def _is_state_of_filter(self, group: _Group, p: torch.Tensor, saved: Mapping[str, Any]) -> bool:
        return not misfit(self._native(group | {"stacks": []}, [p], "meta").slots()[0], saved)

    def _is_edited(self) -> bool:
        return self._published is not None and (self.state is not self._published or self._published.edits.made)

    def _publish(self) -> None:
        """Shows the native tensors in `state`, once background work on them is done. The user's edits come first."""
        before = {id(engine): engine.shown for engine in self._engines.values()}
        live = {p: slots for engine in self._engines.values() for p, slots in engine.shown_state().items()}
        if self._is_edited():
            # What one rank keeps for all is shown as a copy, which is out of date unless the user has replaced it.
            live = {
                p: {key: live[p][key] if x is shown.get(key) else x for key, x in self.state[p].items()}
                for engine in self._engines.values()
                for p, shown in before[id(engine)].items()
                if p in self.state
            }
            self._engines = {}
        groups = set(map(id, self.param_groups))
        self._engines = {key: engine for key, engine in self._engines.items() if key in groups}
        edits = Edits()
        entries = {p: Watched(slots, edits) for p, slots in (dict(self.state) | live).items()}
        self.state = self._published = WatchedState(entries, edits)
