"""Runs the command: forked from a loaded copy (see fork_server.cpp), or as a new process where that would differ."""

import atexit
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

TIMEOUT = 600
# The variables that libraries may read while they are loaded, which for a forked command is too late.
READ_AT_LOAD = ("LD_", "MALLOC_", "GLIBC_", "OMP_", "KMP_", "MKL_", "DNNL_", "ONEDNN_", "ATEN_", "TORCH_", "THP_")


def read_at_load(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_LOAD)}


def encoded(word):
    return os.fsencode(word).hex()


class ForkServer:
    """Starts on first use, and runs one command at a time."""

    def __init__(self):
        self.process = None
        self.environment = dict(os.environ)
        atexit.register(self.stop)

    def start(self):
        program = Path(shutil.which("palmette")).with_name("palmette_fork_server")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([program, "--fork-server"], env=self.environment, text=True, **pipes)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def can_run(self, environment):
        return read_at_load(environment) == read_at_load(self.environment)

    def status_of(self, request):
        if not self.process:
            self.start()
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return os.waitstatus_to_exitcode(int(self.process.stdout.readline()))
        except BaseException:
            self.stop()  # A late answer would be taken for the next command's.
            raise

    def run(self, words, environment, cwd=None):
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
            request = {
                "words": list(map(encoded, words)),
                "environment": [encoded(f"{name}={value}") for name, value in environment.items()],
                "folder": encoded(os.path.abspath(cwd or os.curdir)),
                "stdout": encoded(out.name),
                "stderr": encoded(err.name),
                "timeout": TIMEOUT,
            }
            return subprocess.CompletedProcess(words, self.status_of(request), out.read(), err.read())


server = ForkServer()


def run(*words, env=None, new_process=False, launcher=(), **options):
    """As subprocess.run, with `env` added to the environment. Any option but `cwd` also makes a new process."""
    command, environment = [*launcher, "palmette", *map(str, words)], {**os.environ, **(env or {})}
    if new_process or launcher or options.keys() - {"cwd"} or not server.can_run(environment):
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=TIMEOUT, **options)
    return server.run(command, environment, **options)
