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
    assert (tmp_path / "m").stat().st_size < record["bytes"] + 3 * 128 * 4 + 6000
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


def test_a_size_is_met_closely():
    assert 24_000 < palmette.compress(*network(), size="28kB")["bytes"] <= 28_000


def test_max_kl_is_met_on_the_held_out_batch_or_the_model_stays_dense():
    dense = random_model("llama", hidden_size=64, intermediate_size=128)
    ids, sizes = torch.randint(320, (9, 4, 64), generator=torch.Generator().manual_seed(0)), []
    for most in (0.3, 0.02):
        record = palmette.compress(model := copy.deepcopy(dense), list(ids), max_kl=most, held_out=1)
        p, q = (own(ids[-1]).logits.log_softmax(2) for own in (dense, model))
        assert most / 4 < record["kl"] <= most
        assert (p.exp() * (p - q)).sum(2).mean().item() == pytest.approx(record["kl"], rel=0.25)  # It rounds inputs.
        sizes.append(record["bytes"])
    assert sizes[0] < sizes[1]
    with pytest.raises(ValueError, match="batches that are not fitted"):
        palmette.compress(copy.deepcopy(dense), [ids[0]], max_kl=0.1)
    with pytest.raises(RuntimeError, match="the finest types give"):
        palmette.compress(model := copy.deepcopy(dense), list(ids), max_kl=1e-12)
    assert model(ids[0]).logits.equal(dense(ids[0]).logits)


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
        ({}, "give exactly one of"),
        ({"size": "12 parsecs"}, "size is '12 parsecs'"),
        ({"max_kl": 0.1}, "output has `logits`"),
        ({"bits": 1.5}, "these layers take at least 1.8"),
        ({"type": "Q4_0"}, "call compress_model"),
        ({"type": "P4", "method": "wanda+gptq"}, "Call palmette.prune"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        palmette.compress(*network(), **options)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 4, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def convolving():
    return nn.Sequential(nn.Conv2d(64, 128, 3, padding=1), nn.ReLU(), nn.Conv2d(128, 128, (1, 3), stride=2, groups=2))


def mixture():
    return random_model("qwen3_moe", hidden_size=64, moe_intermediate_size=64, num_experts=4, num_experts_per_tok=2)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (convolving, lambda: torch.randn(8, 64, 9, 9).cumsum(1)),
        (Attending, lambda: torch.randn(8, 40, 128).cumsum(2) / 8),
        (mixture, lambda: torch.randint(320, (8, 64))),
    ],
    ids=["convolutions", "attention", "experts"],
)
def test_other_layers_are_rounded_in_place_and_saved_as_codes(make, draw, tmp_path):
    torch.manual_seed(0)
    dense, (x, *batches) = make().eval().requires_grad_(False), [draw() for _ in range(7)]
    model, plain = copy.deepcopy(dense), copy.deepcopy(dense)

    def output(own):
        return getattr(y := own(x), "logits", y)

    record = palmette.compress(model, batches, bits=5)
    palmette.compress(plain, batches, type="P4", method="nearest")
    assert 0 < (output(model) - output(dense)).square().mean() < (output(plain) - output(dense)).square().mean() / 3
    assert record["bits_per_weight"] <= 5 and all("gate" in name or "head" in name for name in record["dense_layers"])
    palmette.save_packed(copy.deepcopy(model), tmp_path / "m")
    others = sum(p.numel() for p in dense.parameters()) - sum(layer["weights"] for layer in record["layers"])
    assert (tmp_path / "m").stat().st_size < record["bytes"] + 4 * others + 40_000
    again = palmette.load_packed(tmp_path / "m", make().eval())
    assert torch.allclose(output(again), output(model), atol=0.05 * output(model).std().item())
    palmette.save_packed(again, tmp_path / "again")
    assert (tmp_path / "again").stat().st_size == (tmp_path / "m").stat().st_size


def test_a_rounded_layer_that_has_changed_is_saved_as_it_is(tmp_path):
    palmette.compress(model := convolving(), list(torch.randn(3, 8, 64, 9, 9)), type="M4")
    assert model[0].weight.eq(0).float().mean() >= 0.5
    model[2].weight.data[-1, 0, 0, 0] = 7
    palmette.save_packed(model, tmp_path / "m")
    again = palmette.load_packed(tmp_path / "m", convolving())
    assert all(again[i].weight.equal(model[i].weight) for i in (0, 2))


def test_layers_that_codes_would_not_shrink_stay_as_they_are():
    model = nn.Sequential(nn.Conv2d(128, 128, 3, groups=32), nn.Conv2d(128, 128, 1))
    before = model[0].weight.clone()
    record = palmette.compress(model, list(torch.randn(3, 4, 128, 9, 9)), bits=5, include=["0", "1"])
    assert record["dense_layers"] == ["0"] and model[0].weight.equal(before)


def test_a_layer_without_gradients_is_rounded_too():
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    batches = list(torch.randn(3, 256, 128))
    record = palmette.compress(model, batches, bits=5, forward=lambda m, x: m[1](torch.no_grad()(m[0].__call__)(x)))
    assert len(record["layers"]) == 2 and record["passed"]


@pytest.mark.parametrize("rounded", [False, True])
def test_a_file_does_not_load_into_a_convolution_of_another_shape(rounded, tmp_path):
    model = nn.Sequential(nn.Conv2d(16, 32, 3, bias=False))
    if rounded:
        palmette.compress(model, list(torch.randn(3, 8, 16, 9, 9)), type="P4", include="0")
    palmette.save_packed(model, tmp_path / "m")
    with pytest.raises(RuntimeError, match="shape"):
        palmette.load_packed(tmp_path / "m", nn.Sequential(nn.Conv2d(32, 16, 3, bias=False)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_layer_that_is_used_twice_is_saved_once_in_any_precision(dtype, tmp_path):
    def make():
        return nn.Sequential(shared := nn.Linear(128, 128), nn.Tanh(), shared, nn.Linear(128, 128)).to(dtype)

    x = torch.randn(4, 64, 128, dtype=dtype)
    record = palmette.compress(model := make(), list(x), bits=4)
    palmette.save_packed(model, tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < record["bytes"] + 8000
    assert palmette.load_packed(tmp_path / "m", make())(x).equal(model(x))
