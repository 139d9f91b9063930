"""A real S3 server on loopback (SeaweedFS), behind a door that a test can shut."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.processes import free_port, wait_until

KEYS = {"accessKey": "tests", "secretKey": "made-up"}


class Door:
    """Forwards connections to `port` while it is open, and cuts them while it is shut."""

    def __init__(self, port):
        self.is_open, self._port, self._listener = True, port, socket.create_server(("127.0.0.1", 0))
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(1 << 16)) and self.is_open:
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def s3_server(folder):
    """Yields the door, and the environment in which a client finds the bucket `runs` through it."""
    s3fs = pytest.importorskip("s3fs")
    weed = shutil.which("weed", path=os.pathsep.join([str(Path(sys.prefix, "seaweedfs/bin")), os.environ["PATH"]]))
    if not weed:
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "tests", "credentials": [KEYS], "actions": ["Admin"]}]})
    )
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
    }
    flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 100}
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in (flags | ports).items())]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server:
        try:
            wait_until(lambda: server.poll() is not None or b"Start Seaweed S3" in (folder / "log").read_bytes())
            assert server.poll() is None, (folder / "log").read_text()
            door = Door(ports["s3.port"])
            store = s3fs.S3FileSystem(
                endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
                key=KEYS["accessKey"],
                secret=KEYS["secretKey"],
                use_listings_cache=False,
            )
            store.mkdir("runs")
            store.pipe("runs/ready", b"once a volume takes writes")
            environment = {"AWS_ACCESS_KEY_ID": KEYS["accessKey"], "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"]}
            environment |= {
                "AWS_ENDPOINT_URL": door.address,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_MAX_ATTEMPTS": "1",
            }
            yield door, store, environment
        finally:
            server.kill()
