"""Measures how much each matrix matters to a model's output."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .. import _core
from .._structure import Matrix
from .products import Convolution, Products
from .running import Run
from .trace import main_output

_PROBED_ROWS = 2048


class Probe(Products):
    """Shows the engine some rows of each matrix's inputs, with the gradients of a random loss at its outputs."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        super().__init__(matrices)
        self.seen = {matrix: _core.Observations() for matrix in matrices}
        self.positions = 0  # Of the logits that it has probed.
        self._rows = [0] * len(matrices)
        self._zero = torch.zeros((), requires_grad=True)  # Every output depends on it, whatever else is frozen.

    def observe(self, runs: Sequence[Run]) -> None:
        """All are measured on the same batches, until half have had enough rows."""
        for seed, run in enumerate(runs):
            with torch.enable_grad():
                with self:
                    result = run()
                output = main_output(logits := getattr(result, "logits", result))
                if output is not None and output.requires_grad:
                    is_classes = logits is not result and output.shape[-1] > 1
                    gradient = _core.probing_gradient(output.detach(), is_classes, seed)
                    self.positions += output[..., 0].numel() if is_classes else 0
                    try:
                        torch.autograd.grad(output, self._zero, gradient, allow_unused=True)
                    except RuntimeError as error:
                        error.add_note("A budget measures each layer by the model's gradient. type= needs none.")
                        raise
            if sorted(self._rows)[len(self._rows) // 2] >= _PROBED_ROWS:
                return

    def multiply(self, number: int, x: Tensor, bias: Tensor | None) -> Tensor:
        y = nn.functional.linear(x, self.matrices[number].weight, bias) + self._zero
        rows = x.detach().reshape(-1, x.shape[-1])
        step = len(rows) // _PROBED_ROWS + 1
        self._watch(y, number, rows[::step].clone(), step, lambda gradient: gradient.reshape(-1, y.shape[-1]))
        return y

    def convolve(self, numbers: list[int], x: Tensor, bias: Tensor | None, convolution: Convolution) -> Tensor:
        y = convolution(x, torch.cat([self.matrices[n].weight for n in numbers]).movedim(-1, 1), bias) + self._zero
        axis = -1 - len(convolution.kernel)
        step = y.numel() // y.shape[axis] // _PROBED_ROWS + 1
        for i, part in enumerate(convolution.padded(x.detach()).chunk(len(numbers), 1)):

            def rows_of(gradient: Tensor, i: int = i) -> Tensor:
                return gradient.chunk(len(numbers), axis)[i].movedim(axis, -1).flatten(0, -2)

            taken = _core.sampled_patches(part, convolution.kernel, convolution.stride, convolution.dilation, step)
            self._watch(y, numbers[i], taken, step, rows_of)
        return y

    def _watch(self, y: Tensor, number: int, taken: Tensor, step: int, rows_of: Callable[[Tensor], Tensor]) -> None:
        """`taken` has one in every `step` of the inputs."""

        def note(gradient: Tensor) -> None:
            self.seen[self.matrices[number]].add(taken, rows_of(gradient)[::step] * step**0.5)
            self._rows[number] += len(taken)

        if y.requires_grad:
            y.register_hook(note)
