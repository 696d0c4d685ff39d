"""The Python module with the simulated device. It has a process of its own, since autograd counts devices only once."""

import subprocess
import sys

import pytest

from bench import gpu

START = """
import copy, ctypes, pathlib, types, palmette, torch
from torch import nn

ctypes.CDLL(str(pathlib.Path(palmette.__file__).parents[2] / "lib" / "libpalmette_device_simulated.so"))
torch.manual_seed(0)
torch._register_device_module("simulated", types.SimpleNamespace(get_amp_supported_dtype=lambda: [torch.bfloat16]))
block = lambda: nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 8))
model = nn.Sequential(block(), block())
other = copy.deepcopy(model)
batches = list(torch.randn(12, 6, 4, 8))
"""
END = """
for a, b in zip(model.parameters(), other.parameters()):
    assert torch.allclose(a, b.cpu(), atol=1e-3), (a - b.cpu()).abs().max()
"""
PRUNE = """
options = {"recover": True, "settings": {"recover.float32": True}}
record = palmette.prune(other, batches, device="simulated:1", **options)
palmette.prune(model, batches, **options)
assert len(record["recovery"]) == 2 and record["sparsity"] == 0.5 and all(p.is_cpu for p in other.parameters())
"""
TRAIN_AND_PRUNE = """
for network, device in ((model, "cpu"), (other.to("simulated:1"), "simulated:1")):
    optimizer = palmette.optim.Muon(network, iteration_dtype="float32")
    for x in batches[:3]:
        optimizer.zero_grad()
        network(x.to(device)).square().mean().backward()
        optimizer.step()
    palmette.prune(network, [x.to(device) for x in batches], method="sparsegpt", recover=False)
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", [PRUNE, TRAIN_AND_PRUNE], ids=["staying on the CPU", "on the device"])
def test_a_users_model_ends_as_on_the_cpu(program, tmp_path, monkeypatch):
    (counts := tmp_path / "counts").touch()
    monkeypatch.setenv("PALMETTE_SIMULATED_COUNTS", str(counts))
    done = subprocess.run([sys.executable, "-c", START + program + END], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any(counts.read_bytes())


JOIN = """
import os, sys, palmette_hooks, torch.distributed as dist
from palmette.distributed import CodecHook, DistributedOptimizer, Pipeline

rank, os.environ["GLOO_SOCKET_IFNAME"] = int(sys.argv[1]), "lo"
device, store = torch.device("simulated", rank), dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
backend = palmette_hooks.backend_of(device, dist.PrefixStore("device", store), rank, 2)
dist.group.WORLD._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
for network, place in ((model, torch.device("cpu")), (other.to(device), device)):
"""
SHARED = """
    for x in batches[rank:8:2]:
        optimizer.zero_grad()
        network(x.to(place)).square().mean().backward()
        optimizer.step()
"""
HOOKED = """
    network = nn.parallel.DistributedDataParallel(network, init_sync=False)
    optimizer, hook = torch.optim.SGD(network.parameters(), 0.1), CodecHook(network, "powersgd", rank=1)
    assert hook._group.is_connected() == (place == device)
"""
SHARDED = """
    optimizer = DistributedOptimizer(network, palmette.optim.AdamW(network.parameters(), 1e-2), shard=3)
    assert optimizer._group.is_connected() == (place == device)
"""
PIPELINED = """
    stage = Pipeline(list(network), nn.functional.mse_loss, "2bw", micro_batches=3, device=place, clip=0.5)
    optimizer = torch.optim.SGD(stage.parameters(), 0.1)
    for x in batches[:4]:
        stage.step(x, x.sin(), optimizer)
    stage.finish()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [HOOKED + SHARED, SHARDED + SHARED + "    optimizer.finish()", PIPELINED],
    ids=["hook", "shards", "stages"],
)
def test_two_ranks_with_a_device_each_end_as_on_the_cpu(program, tmp_path):
    moved = "assert not all(a.equal(b) for a, b in zip(model.parameters(), first.parameters()))"
    whole = "\n".join([START, "first = copy.deepcopy(model)", JOIN, program, END, moved, "dist.barrier()"])
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", whole, str(rank), tmp_path / "store"], stderr=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=120)[1]
            assert rank.returncode == 0, errors
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_gpu_benchmarks_run_at_a_tiny_size():
    results = gpu.main(["--device", "cpu", "--tiny"])
    assert results.keys() == gpu.CASES.keys() and results["sparseswaps"]["loss"] == pytest.approx(1, abs=1e-3)


def test_a_joint_method_names_the_tensors_that_lie_apart():
    program = START + "other[0].to('simulated:1')\nfor p in other.parameters(): p.grad = torch.ones_like(p)\n"
    done = subprocess.run(
        [sys.executable, "-c", program + "palmette.optim.DoG(other).step()"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert "dog needs all its tensors on one device" in done.stderr
