"""Pruning any PyTorch module in place."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _core
from .._arguments import as_text, filled, listed
from .._progress import Listener, warn
from .calibration import Choice, listing
from .running import Forward


def prune(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    sparsity: float | None = None,
    pattern: str | None = None,
    method: str | None = None,
    recover: bool | None = None,
    allocation: str | None = None,
    include: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    settings: Mapping[str, float] | None = None,
    samples: int | None = None,
    held_out: int | None = None,
    seed: int | None = None,
    blocks: Iterable[nn.Module] | None = None,
    forward: Forward | None = None,
    progress: bool | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """Prunes a model's linear, Conv1D and convolution layers in place, block by block, and returns a record of it.

    Each of `batches` is an input of the model: a tensor, a dict of keywords, or a tuple whose items beyond the required
    arguments are labels. For any other, `forward(model, batch)` makes the call. `samples` batches are fitted, by
    default all but the `held_out` last ones, which measure the errors and decide whether a block's recovery is kept.
    Padding that a mask marks is left out. The record opens with a `verdict`, and whether the model has `passed`.

    By default the layers in the repeated blocks are pruned, or all layers if there are no such blocks. `blocks` names
    the modules to take as blocks, and the globs of `include` and `skip` choose layers. The other arguments are the
    flags of `palmette prune`. After any exception, KeyboardInterrupt too, the model is as it was.

    With `device`, such as "cuda", the model stays where it is, and one block's layers at a time are multiplied and
    solved there.
    """
    start = time.perf_counter()
    recipe = {"sparsity": sparsity, "pattern": pattern, "method": method, "recover": recover, "allocation": allocation}
    layers = {"include": listed(include), "skip": listed(skip), "settings": as_text(settings), "seed": seed}
    options = filled(_core.PruneOptions(), recipe | layers)
    _core.check_recipe(options)
    choice = Choice(model, blocks, options, "prune")
    with choice.calibrated(batches, samples, held_out, forward) as run, Listener(progress) as listener:
        verdict: dict[str, Any] = {}

        def review() -> None:
            if unrecovered := [choice.names[unit.module] for unit in run.replay.unrecovered]:
                reason = next(iter(run.replay.unrecovered.values()))
                warn(f"{listing(unrecovered)} got no recovery. Of the first, {reason}.")
            verdict.update(run.comparison.verdict())
            if verdict["passed"] is False:
                warn(verdict["verdict"])

        text = _core.prune_network(options, run.described(), run.replay, review, listener, str(device or ""))
        record: dict[str, Any] = json.loads(text)

    for entry in record["layers"]:
        entry["kind"] = entry["name"].removeprefix(choice.names[run.units[entry["block"]].module] + ".")
    return {
        **verdict,
        **record,
        "model_sparsity": sum(entry["zeros"] for entry in record["layers"])
        / sum(p.numel() for p in model.parameters()),
        **choice.record(run),
        "seconds": time.perf_counter() - start,
    }
