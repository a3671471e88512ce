"""The file of fence devices, as people write it."""

import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.recovery import devices
from nova_uniserver.recovery.devices import Devices

CLEAN = """[* bmc]
agent = true
password = 50%#;$x=
[node1 dump]
agent = false
[node1 bmc]
ip = 192.0.2.1
[node2 bmc]
ip = 192.0.2.2
password = own
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "devices"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Devices(path)

    return read


def test_devices_keep_their_order_and_inherit_by_label(read):
    found = read(CLEAN)
    assert [each.label for each in found.of("Node1")] == ["dump", "bmc"]
    assert found.of("node1")[1].settings == {"password": "50%#;$x=", "ip": "192.0.2.1"}
    assert found.of("node2")[0].settings["password"] == "own"
    assert found.of("node3") == []
    assert "own" not in repr(found.of("node2"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Rack 1\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("\nip", "\n    IP").replace("[node1 ", "[ NODE1   "),
        CLEAN.replace(" = ", "="),
    ],
)
def test_a_file_as_it_is_really_saved_reads_the_same(read, text):
    assert read(text).of("node1") == read(CLEAN).of("node1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("password = hunter2\n", "line 1: comes before any [HOST LABEL]"),
        ("[a bmc]\npassword hunter2\n", "line 2: is no 'name = value'"),
        ("[a bmc]\nip = 1\nip = hunter2\n", "line 3: repeats"),
        ("[a bmc]\n[A bmc]\n", "[A bmc]: repeats"),
        ("[a]\n", "should be [HOST LABEL]"),
        ("[a bmc]\nip = 1\n", "[a bmc]: agent is not set"),
        ("[a bmc]\nagent = hunter2\n", "is not installed"),
        ("[a bmc]\nagent = true # hunter2\n", "no comment after it"),
        ("[a bmc]\nagent = true\naction = reboot\n", "action must not be set"),
        ("[a bmc]\nagent = true\ndebug-file = x\n", "debug_file must not be set"),
        ("[* bmc]\nagent = true\n[a bmc]\n[b bmc]\n", "the same device as a's"),
        ("[a bmc]\n".encode("utf-16"), "is not UTF-8"),
        pytest.param(b"\n" * (devices.MAX_BYTES + 1), "larger than 16 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_without_a_secret(read, tmp_path, text, cause):
    with pytest.raises(BadInput) as caught:
        read(text)
    message = str(caught.value)
    assert message.startswith(f"{tmp_path}/devices: ")
    assert cause in message
    assert "hunter2" not in message


def test_redfish_needs_its_system(read, tmp_path):
    agent = tmp_path / "fence_redfish"
    agent.touch(0o700)
    with pytest.raises(BadInput, match="systems_uri is not set"):
        read(f"[a bmc]\nagent = {agent}\n")
