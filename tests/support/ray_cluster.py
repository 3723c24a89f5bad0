"""A real Ray cluster that stays on loopback. Each node is a process of this module, with Ray's below it.

By default Ray finds its address by dialling a public DNS server, listens on every interface, and reports usage.
Its API server asks cloud metadata addresses where it runs even when reports are off, so the head starts none.
Accelerator detection asks them only on a node with TPUs, so each node declares none.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

_HOST = "127.0.0.1"
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: the node's address is loopback, and servers bind to it
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # no stray call may start a cluster with the defaults
    "RAY_AUTH_MODE": "token",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",  # or the workers starve on a busy machine
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RES_OPTIONS": "attempts:0",  # no DNS query: torch's TCP store looks up its peers' names for its log
    "no_proxy": _HOST,
}


class RayCluster:
    """A head with no devices. Drivers need `env`."""

    def __init__(self):
        self._folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")  # socket paths must be short
        self.env = _ENVIRONMENT | {"RAY_AUTH_TOKEN": os.urandom(16).hex(), "RAY_TMPDIR": self._folder}
        self.nodes = {}  # by Ray's id
        self._started = []
        self.address = None
        self.head = None  # its id

    def __enter__(self):
        try:
            self.start_head()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for process in reversed(self._started):
            _kill_tree(process)
        shutil.rmtree(self._folder, ignore_errors=True)

    def start_head(self):
        """After an earlier head's removal, this is a new cluster at the same address."""
        self.head = self.add_node(cpus=0, is_head=True)

    def add_node(self, cpus=1, gpus=0, env=None, is_head=False):
        """Ray takes the counts on trust."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= self.env | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))} | (env or {})
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, json.dumps([self.address, is_head, cpus, gpus])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._started.append(process)
        self.address, node = json.loads(process.stdout.readline())
        self.nodes[node] = process
        return node

    def remove_node(self, node):
        """Without warning, as in a power cut."""
        _kill_tree(self.nodes.pop(node))

    def processes(self, node=None):
        roots = [psutil.Process(each.pid) for name, each in self.nodes.items() if node in (None, name)]
        return [child for root in roots for child in root.children(recursive=True)]

    def running(self, word, node=None):
        """The processes with that word in their command line."""
        found = []
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                found += [process] * any(word in part for part in process.cmdline())
        return found


def _kill_tree(process):
    if process.returncode is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdin.close()
        process.stdout.close()


def _run_node(address, is_head, cpus, gpus):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutApiServer(Node):
        def start_api_server(self, **options):
            self._webui_url = ""

    params = RayParams(
        gcs_address=None if is_head else address,
        gcs_server_port=int(address.rpartition(":")[2]) if is_head and address else None,
        node_ip_address=_HOST,
        num_cpus=cpus,
        num_gpus=gpus,
        resources={"TPU": 0},
        object_store_memory=100 * 2**20,
        plasma_directory=os.environ["RAY_TMPDIR"],
        include_dashboard=False,
        include_log_monitor=is_head,
        no_monitor=True,
        webui="",
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
    )
    node = NodeWithoutApiServer(params, head=is_head)
    print(json.dumps([node.gcs_address, node.node_id]), flush=True)
    sys.stdin.read()  # until the tests' process ends, however it does


if __name__ == "__main__":
    _run_node(*json.loads(sys.argv[1]))
