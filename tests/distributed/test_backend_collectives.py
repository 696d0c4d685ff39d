"""The path that NCCL takes from Python, with Gloo in its place."""

from unittest.mock import patch

import palmette
import palmette_hooks
import pytest
import torch
from palmette.distributed._ranks import transport_of
from ranks import descend, flat, group, network, own_loss


def gloo_for(own_group, device):
    return own_group._get_backend(device)


def train(rank, size, through_backend, hooked, options):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    with patch("palmette.distributed._ranks.backend_for", gloo_for if through_backend else lambda *_: None):
        if hooked:
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group())
            exchange = palmette.distributed.CodecHook(model, **options)
        else:
            exchange = optimizer = palmette.distributed.DistributedOptimizer(model, optimizer, group=group(), **options)
    assert exchange._group.is_connected() == through_backend
    for step in range(4 if hooked or "shard" in options else 4 + rank):  # Ranks may have unequal numbers of batches.
        descend(optimizer, own_loss(model, step, rank, size))
        if step < 3:  # The caller's own collectives come between the exchanges.
            torch.distributed.all_reduce(ranks := torch.ones(1), group=group())
            assert ranks.item() == size
    if not hooked:
        optimizer.finish()
    assert exchange.bytes_sent > 0
    return flat(model)


@pytest.mark.parametrize(
    ("hooked", "options"),
    [
        (False, {}),
        (False, {"shard": 1}),
        (False, {"shard": 3}),
        (False, {"method": "top-k", "keep": 9}),
        (False, {"method": "diloco", "period": 2}),
        (False, {"sync": "gossip", "graph": "ring"}),
        (False, {"method": "co2", "period": 2}),
        (True, {"method": "powersgd", "rank": 1}),
    ],
    ids=str,
)
def test_a_back_end_of_c10d_gives_what_messages_do(hooked, options, gloo):
    expected = gloo(3, train, False, hooked, options)[0]
    for weights in gloo(3, train, True, hooked, options):
        assert torch.allclose(weights, expected, atol=1e-10)


def train_one_matrix(rank, size, through_backend):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64, bias=False)
    optimizer = palmette.optim.Shampoo([model.weight], lr=0.01)
    with patch("palmette.distributed._ranks.backend_for", gloo_for if through_backend else lambda *_: None):
        optimizer = palmette.distributed.DistributedOptimizer(model, optimizer, group=group(), shard=1)
    before = optimizer.bytes_sent
    descend(optimizer, model(torch.eye(64)[rank::size]).square().sum())
    return model.weight.detach(), optimizer.bytes_sent - before


def test_a_matrix_with_one_owner_is_not_padded_for_every_rank(gloo):
    expected = gloo(4, train_one_matrix, False)[0][0]
    for weight, sent in gloo(4, train_one_matrix, True):
        assert torch.allclose(weight, expected, atol=1e-5) and sent < 2 * weight.nbytes


def part(sender, receiver):
    """Parts differ in size, some are empty, and none is contiguous."""
    return (
        (torch.arange(2.0 * ((sender + 2 * receiver) % 4)) + 100 * sender + 10 * receiver)
        .view(2, (sender + 2 * receiver) % 4)
        .t()
    )


def exchange_parts(rank, size):
    into = [torch.full_like(part(other, rank), -1) for other in range(size)]
    backend = gloo_for(group(), torch.device("cpu"))
    assert palmette_hooks.all_to_all(transport_of(group()), backend, [part(rank, other) for other in range(size)], into)
    return into


def test_all_to_all_gives_each_rank_its_part_from_every_other(gloo):
    for rank, parts in enumerate(gloo(3, exchange_parts)):
        assert all(own.equal(part(other, rank)) for other, own in enumerate(parts) if other != rank)
