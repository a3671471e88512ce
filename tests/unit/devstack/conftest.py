import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.unit.devstack.keystone import Keystone
from tests.unit.devstack.node import Node


@pytest.fixture
def keystone() -> Iterator[Keystone]:
    with Keystone() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def node(tmp_path: Path, keystone: Keystone) -> Node:
    """A controller that is also a host."""
    return Node(tmp_path / "alpha", keystone.url)


@pytest.fixture
def compute_node(tmp_path: Path, keystone: Keystone) -> Node:
    node = Node(tmp_path / "beta", keystone.url)
    node.env["ENABLED_SERVICES"] = "n-cpu,placement-client"
    return node
