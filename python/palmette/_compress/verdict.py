"""Measures a pruned module against the dense one, on batches that were not fitted."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .running import Run
from .trace import main_output
from .trees import tensors_in


class Comparison:
    """It is made while the model is dense. A causal language model is judged by perplexity, any other by its output."""

    def __init__(self, model: nn.Module, runs: Sequence[Run]) -> None:
        self._model, self._runs = model, runs
        self._perplexity = self._measured_perplexity()
        self._outputs = self._measured_outputs() if self._perplexity is None else None

    def verdict(self, rounded: bool = False) -> dict[str, Any]:
        """The fields that open the record of a run."""
        found = None
        if self._perplexity is not None and (pruned := self._measured_perplexity()) is not None:
            found = _core.perplexity_verdict(self._perplexity, pruned, rounded)
        elif (dense := self._outputs) is not None and dense.var() > 0:
            outputs = self._measured_outputs()
            if outputs is not None and outputs.shape == dense.shape:
                found = _core.output_verdict(float((outputs - dense).square().mean() / dense.var()), rounded)
        if found is None:
            return {"verdict": "The model gave no outputs to compare with the dense ones.", "passed": None}
        return {"verdict": found.text, "passed": found.passed}

    def divergence(self) -> Callable[[], float]:
        """Keeps the logits of the model as it is. The result measures the mean KL divergence from those."""

        def logits(run: Run) -> Tensor:
            found = getattr(run(), "logits", None)
            if not isinstance(found, Tensor) or found.shape[-1] < 2:
                raise ValueError("max_kl needs a model whose output has `logits`. Give forward=, or another budget.")
            return found

        dense = [logits(run) for run in self._runs]
        positions = sum(own[..., 0].numel() for own in dense)
        return lambda: sum(map(_core.summed_divergence, dense, map(logits, self._runs))) / positions

    @staticmethod
    def _output(run: Run) -> Tensor | None:
        """None if the model gives no floating-point tensor, or only a loss."""
        output = run()
        return main_output([x for x in tensors_in(getattr(output, "logits", output)) if x.dim()])

    def _measured_outputs(self) -> Tensor | None:
        parts = [x.flatten().float() for x in map(self._output, self._runs) if x is not None]
        return torch.cat(parts) if sum(map(len, parts)) > 1 else None

    def _measured_perplexity(self) -> float | None:
        config = getattr(self._model, "config", None)
        if not hasattr(self._model, "generate") or getattr(config, "is_encoder_decoder", True):
            return None
        losses = []
        for run in self._runs:
            batch = run.batch
            ids = batch.get("input_ids") if isinstance(batch, dict) else next(iter(tensors_in(batch)), None)
            logits = self._output(run)
            if ids is None or ids.is_floating_point() or logits is None or logits.shape[:-1] != ids.shape:
                return None
            for row, targets in zip(logits, ids, strict=True):
                losses.append(nn.functional.cross_entropy(row[:-1].float(), targets[1:].long(), reduction="none"))
        return float(torch.cat(losses).double().mean().exp()) if sum(map(len, losses)) else None
