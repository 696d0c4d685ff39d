"""Running the command on the simulated device of tests/simulated, and reading what it counts."""

import struct
import tempfile
from collections import Counter

from support import result

DEVICE = "simulated:1"  # Code that forgets a tensor's device takes the first.
COUNTERS = [
    "launches",
    "waits",
    "uploaded",
    "downloaded",
    "replays",
    "own_kernels",
    "float32_products",
    "unfused_attention",
    "packed_attention",
    "collectives",
    "on_first",
    "on_second",
]
# The kernels run a thread at a time here. Tests that are about something else take their twins.
TWINS = {"PALMETTE_KERNELS": "off"}


def counted(*words, device=DEVICE, env=None, **options):
    """The command's result on the device, and its counts."""
    with tempfile.NamedTemporaryFile("rb") as file:
        found = result(
            *words, "--device", device, env={"PALMETTE_SIMULATED_COUNTS": file.name, **(env or {})}, **options
        )
        counts = Counter(dict(zip(COUNTERS, struct.unpack(f"{len(COUNTERS)}q", file.read()), strict=True)))
    assert counts["on_second"] > 0 and (device != DEVICE or counts["on_first"] == 0)
    return found, counts


def sets(settings):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
