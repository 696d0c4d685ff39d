"""palmette.compress on PyTorch modules."""

import copy

import palmette
import pytest
import torch
from support import random_model
from torch import nn


def network():
    """The first layer's errors are magnified, and the second adds little to the output."""

    class Skewed(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet, self.last = nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 128)

        def forward(self, x):
            return self.last(self.loud(x).relu_() + 0.03 * self.quiet(x))

    torch.manual_seed(0)
    mixing = torch.randn(128, 128) * torch.logspace(0, -1.5, 128)[:, None] / 4
    return Skewed().requires_grad_(False), list(torch.randn(9, 300, 128) @ mixing)


def error(model, dense, x):
    return ((model(x) - dense(x)).square().mean() / dense(x).var()).item()


def test_the_bits_go_where_they_matter_and_the_model_stays_small_on_disk(tmp_path):
    dense, (*batches, x) = network()
    model, uniform, plain = (copy.deepcopy(dense) for _ in range(3))
    budget = palmette.compress(uniform, batches, type="P4")["bits_per_weight"]
    record = palmette.compress(model, batches, bits=budget)
    palmette.compress(plain, batches, type="P4", method="nearest")
    types = {layer["name"]: layer["type"] for layer in record["layers"]}
    assert types["quiet"] == "P2" and types["loud"] > "P4" and record["bits_per_weight"] <= budget and record["passed"]
    assert 4 * error(model, dense, x) < 2 * error(uniform, dense, x) < error(plain, dense, x)
    palmette.save_packed(model, tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < record["bytes"] + 3 * 128 * 4 + 5000
    assert palmette.load_packed(tmp_path / "m", network()[0])(x).equal(model(x))
    assert isinstance(copy.deepcopy(model).loud, palmette.PackedLinear)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_transformer_gains_from_aiming(family):
    dense, ids = random_model(family), torch.randint(320, (17, 4, 64), generator=torch.Generator().manual_seed(0))
    found = []
    for recover in (False, True):
        record = palmette.compress(model := copy.deepcopy(dense), list(ids[1:]), type="P3", recover=recover)
        found.append((model(ids[0]).logits - dense(ids[0]).logits).square().mean())
    assert found[1] < 0.95 * found[0] and record["verdict"].startswith("After rounding, the perplexity")
    assert palmette.compress(copy.deepcopy(dense), list(ids), bits=12)["bits_per_weight"] <= 12


def test_after_an_error_the_model_is_as_it_was():
    dense, batches = network()
    model = copy.deepcopy(dense)

    def forward(own, x):
        if not own.last.weight.equal(dense.last.weight):
            raise KeyboardInterrupt
        return own(x)

    with pytest.raises(KeyboardInterrupt):
        palmette.compress(model, batches, bits=4, forward=forward)
    assert model(batches[0]).equal(dense(batches[0])) and type(model.loud) is nn.Linear


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either bits= or type="),
        ({"bits": 1.5}, "these layers take at least 2.5"),
        ({"type": "Q4_0"}, "call compress_model"),
        ({"type": "P4", "method": "wanda+gptq"}, "Call palmette.prune"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        palmette.compress(*network(), **options)


def test_convolutions_stay_dense_with_a_warning():
    model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Flatten(), nn.Linear(128, 8))
    with pytest.warns(UserWarning, match="0.weight will stay dense"):
        assert palmette.compress(model, list(torch.randn(4, 64, 64, 4)), type="P6")["dense_layers"] == ["0"]
