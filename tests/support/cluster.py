"""Two nodes for torchrun: network namespaces joined by a veth pair, each with its own directory."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

_INTERFACE = "cluster0"
_ADDRESSES = ("10.0.0.1", "10.0.0.2")  # they exist only inside the namespaces, as does the port
_TIMEOUT_SECONDS = 600
_HIDE_DIRECTORY = 'mount -t tmpfs tmpfs "$0" && exec "$@"'


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Cluster:
    namespaces: list[str]
    directories: list[Path]

    def run_commands(self, commands):
        """Run `commands` in one torchrun job with a rank on each node. See `rank_driver` for their format.

        Return each command's results by rank. That of a killed rank is None.
        """
        with ExitStack() as exit_stack:
            agents = []
            for rank, directory in enumerate(self.directories):
                (directory / "commands.json").write_text(json.dumps(commands))
                agents.append(exit_stack.enter_context(self._start_agent(rank)))
                exit_stack.callback(agents[-1].terminate)
            for agent in agents:
                agent.wait(_TIMEOUT_SECONDS)
        results = {name: [_read_result(path, name) for path in self.directories] for name in commands}
        logs = [(directory / "torchrun.log").read_text() for directory in self.directories]
        assert all(rank_results[0] for rank_results in results.values()), "\n".join(logs)
        return results

    def _start_agent(self, rank):
        directory = self.directories[rank]
        command = ["ip", "netns", "exec", self.namespaces[rank]]  # which also makes mounts private
        command += ["sh", "-c", _HIDE_DIRECTORY, self.directories[1 - rank]]
        command += [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        command += [f"--master-addr={_ADDRESSES[0]}", "--master-port=29500", "-m", "support.rank_driver"]
        python_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": _INTERFACE,
            "FACTLAB_CACHE": str(directory / "cache"),
            "FACTLAB_MIRROR": "no-downloads-in-tests://",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, python_paths)),
        }
        with (directory / "torchrun.log").open("w") as log:
            return subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)


def _read_result(directory, name):
    path = directory / "outputs" / f"{name}.json"
    return CommandResult(*json.loads(path.read_text())) if path.exists() else None


@contextmanager
def create_cluster(directories):
    """Yield a `Cluster` whose nodes cannot see each other's directory, or skip the test."""
    if not (shutil.which("ip") and os.geteuid() == 0):
        pytest.skip("needs root and iproute2 to create network namespaces")

    def run_ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)

    first, second = namespaces = [f"factlab-{uuid.uuid4().hex[:12]}" for _ in directories]
    with ExitStack() as exit_stack:
        try:
            for namespace in namespaces:
                run_ip("netns", "add", namespace)
                exit_stack.callback(run_ip, "netns", "delete", namespace)  # with its end of the veth pair
            other_end = ["peer", "name", _INTERFACE, "netns", second]
            run_ip("-n", first, "link", "add", _INTERFACE, "type", "veth", *other_end)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot create network namespaces: {error.stderr.strip()}")
        for namespace, address in zip(namespaces, _ADDRESSES, strict=True):
            run_ip("-n", namespace, "address", "add", f"{address}/24", "dev", _INTERFACE)
            for interface in (_INTERFACE, "lo"):
                run_ip("-n", namespace, "link", "set", interface, "up")
        yield Cluster(namespaces, directories)
