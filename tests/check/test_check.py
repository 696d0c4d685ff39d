"""`palmette check`, on the CPU and on the simulated device."""

import palmette
import pytest
from devices import DEVICE, counted
from support import refusal, run


@pytest.mark.slow
def test_check_passes_and_runs_every_kernel():
    found, counts = counted("check", "--quick")
    assert found["failed"] == 0 and found["passed"] == len(found["checks"]) > 20 and counts["replays"] > 0
    assert counts["collectives"] == 6


def test_check_on_the_cpu_compares_every_tuned_operation():
    found = palmette.check(quick=True)
    assert found["failed"] == 0 and {check["kind"] for check in found["checks"]} == {"operation", "job"}


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_check_and_is_left_out_of_a_job():
    done = run("check", "--quick", "--device", DEVICE, env={"PALMETTE_SIMULATED_BROKEN": "1"})
    verdicts = {line[:35].strip(): "FAILED" in line for line in done.stdout.splitlines()[1:]}
    assert done.returncode == 1 and verdicts["RMSNorm"] and verdicts["SparseSwaps"] and verdicts["AdamW"]
    assert not verdicts["train lm"] and not verdicts["prune"] and not verdicts["generate, packed"]
    assert "The kernel for RMSNorm is not used" in done.stderr


def test_devices_that_are_not_there():
    assert "is not available" in refusal("check", "--device", "simulated:2")
    assert "unknown device" in refusal("check", "--device", "mpi")
