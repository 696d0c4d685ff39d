"""The rounding methods on one layer."""

import itertools
from pathlib import Path

import numpy as np
import palmette
import pytest
import torch

TYPES = ["P2", "P3", "P4", "P5", "P6", "P8", "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K", "Q4_1", "Q5_0", "Q5_K"]
TYPES += ["Q5_1", "Q6_K", "Q8_0", "INT4", "INT8"]


def layer(outputs=8, inputs=256):
    """Its inputs are correlated, and unequal in size."""
    random = np.random.RandomState(0)
    x = random.randn(2 * inputs, inputs) + 2 * random.randn(2 * inputs, 12) @ random.randn(12, inputs) / 12**0.5
    x *= np.exp(0.5 * random.randn(inputs))
    return torch.tensor(random.randn(outputs, inputs)).float(), torch.tensor(x.T @ x).float()


def loss(weight, rounded, gram):
    error = (weight - rounded).double()
    return ((error @ gram.double()) * error).sum(1)


def test_gptq_gives_the_weights_of_its_authors_code():
    """The file holds what their fasterquant returns for this layer, with 4 symmetric bits and groups of 128."""
    expected = torch.tensor(np.loadtxt(Path(__file__).parents[1] / "fixtures/rounding/gptq.txt")).float()
    found = palmette.round_layer(*layer(), "INT4", method="gptq")
    # A group's largest weight lies half-way between two levels, so the last bit can send a row another way.
    assert torch.isclose(found, expected, atol=2e-3).all(1).sum() >= 6


@pytest.mark.parametrize("name", TYPES)
def test_each_step_of_the_default_lowers_the_loss(name):
    weight, gram = layer(37)
    exact = {"feedback.ridge": 0}
    methods = [("nearest", {}), ("gptq", {}), ("feedback", exact), ("feedback+grid-search", exact)]
    found = [loss(weight, palmette.round_layer(weight, gram, name, method=m, settings=s), gram) for m, s in methods]
    assert found[0].sum() > 1.5 * found[1].sum() and found[1].sum() > 1.1 * found[2].sum()
    assert found[3].sum() < found[2].sum()
    if name[0] != "P" or name == "P8":  # With a rotation, the padding of the Gram matrix differs in its last bits.
        assert (found[3] <= 1.0001 * found[2]).all()


@pytest.mark.parametrize("name", [name for name in TYPES if name not in ("P2", "P3", "P4", "P5", "P6")])
def test_feedback_without_correlations_or_trials_is_nearest_rounding(name):
    weight, gram = layer()[0], torch.eye(256)
    found = palmette.round_layer(weight, gram, name, method="feedback", settings={"feedback.trials": 1})
    assert (found == palmette.round_layer(weight, gram, name, method="nearest")).float().mean() > 0.999


def test_on_short_rows_the_search_comes_near_brute_force():
    """Only 5 of the 32 inputs are ever nonzero. Brute force has the same scale: the least step between values."""
    weight, small = layer(24, 32)[0], layer(1, 5)[1].double()
    gram = torch.block_diag(small.float(), 1e-6 * torch.eye(27))
    found = palmette.round_layer(weight, gram, "Q4_0", method="nearest+grid-search")
    plain = palmette.round_layer(weight, gram, "Q4_0", method="nearest")
    moves, best = torch.tensor(list(itertools.product(range(-2, 3), repeat=5))), []
    for row, own in zip(weight, found, strict=True):
        scale = own.unique().diff().min()
        best.append(loss(row[:5], own[:5] + scale * moves, small).min())
    reached = loss(weight[:, :5], found[:, :5], small)
    assert (reached >= torch.stack(best) * 0.999).all() and reached.sum() < 1.2 * sum(best)
    assert reached.sum() < 0.75 * loss(weight[:, :5], plain[:, :5], small).sum()


@pytest.mark.parametrize("method", ["nearest", "gptq", ""])
def test_zeros_stay_zeros(method):
    weight, gram = layer()
    pruned = palmette.prune_layer(weight, gram, method="wanda").weight
    assert palmette.round_layer(pruned, gram, "Q4_0", method=method)[pruned == 0].eq(0).all()


@pytest.mark.parametrize("inputs", [256, 70])
def test_a_type_with_a_mask_prunes_half_and_each_bit_comes_nearer_to_pruning_alone(inputs):
    weight, gram = layer(37, inputs)
    pruned = palmette.prune_layer(weight, gram).weight
    found = [palmette.round_layer(weight, gram, f"M{bits}") for bits in range(2, 7)]
    assert all(own[pruned == 0].eq(0).all() for own in found)
    assert max(len(row[:64].unique()) for row in found[0]) == 5
    losses = [loss(pruned, own, gram).sum() for own in found]
    assert all(coarse > 2.5 * fine for coarse, fine in itertools.pairwise(losses))


def test_rounding_follows_pruning_in_one_chain():
    weight, gram = layer()
    mask = palmette.prune_layer(weight, gram, method="sparsegpt", pattern="2:4").mask
    found = palmette.round_layer(weight, gram, "INT4", method="sparsegpt+gptq", pattern="2:4")
    assert found[~mask].eq(0).all() and max(len(group.unique()) for group in found.view(-1, 128)) <= 16


@pytest.mark.parametrize("name", ["P2", "P8", "Q2_K", "Q4_1", "IQ4_XS"])
@pytest.mark.parametrize("size", [0, 1e-3, 1e3])
def test_dead_inputs_empty_rows_and_any_unit(name, size):
    weight, gram = layer()
    weight[0], gram[:70], gram[:, :70] = 0, 0, 0
    found = palmette.round_layer(size * weight, gram, name)
    assert found[0].eq(0).all() and loss(size * weight, found, gram).sum() <= 0.1 * loss(size * weight, 0, gram).sum()
    assert palmette.round_layer(weight, 0 * gram, name).isfinite().all()


def test_a_rotated_type_takes_any_number_of_inputs():
    weight, gram = layer(5, 70)
    assert loss(weight, palmette.round_layer(weight, gram, "p6"), gram).sum() < 1e-3 * loss(weight, 0, gram).sum()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Q4_K_M", {}, "unknown type 'Q4_K_M'. Did you mean 'Q4_K'"),
        ("Q4_K", {}, "has 96 inputs, and Q4_K needs a multiple of 256"),
        ("P4", {"sparsity": 0.5}, "P4 cannot hold exact zeros"),
        ("P4", {"method": "gptq+wanda"}, "'wanda' does not round"),
        ("P4", {"method": "gptq+nearest"}, "would discard the method before it"),
        ("P4", {"method": "gptq", "settings": {"feedback.trials": 3}}, "no effect"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(ValueError, match=message):
        palmette.round_layer(*layer(2, 96), name, **options)
