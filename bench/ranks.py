"""Several processes at once."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .harness import Measurement, command
from .links import ADDRESSES, DEVICE, Link


def side_by_side(*lines: Sequence[object]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(len(lines)) as pool:
        return list(pool.map(lambda words: command(*words), lines))


def under_gloo(
    folder: Path, module: str, words: Sequence[object], link: Link | None = None, size: int = 2
) -> Measurement:
    """The last line that the first of some single-threaded ranks prints."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address, device = (ADDRESSES[0], DEVICE) if link else ("127.0.0.1", "lo")
    variables = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": device,
    }
    with (folder / "peer.log").open("a") as log:
        ranks = [
            subprocess.Popen(
                [*(link.inside(rank) if link else []), sys.executable, "-m", f"bench.{module}", *map(str, words)],
                env=os.environ | variables | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                stderr=log,
            )
            for rank in range(size)
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    measured: Measurement = json.loads(outputs[0].splitlines()[-1])
    return measured
