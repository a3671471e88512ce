"""The file of fence devices, as people write it."""

import functools
from pathlib import Path

import pytest

from nova_uniserver.exception import BadInput
from nova_uniserver.recovery.fencing import devices, metadata, targets
from nova_uniserver.recovery.fencing.devices import Devices
from tests.fence_devices import section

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


load_once = functools.cache(metadata.load)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "load", load_once)

    def read(text):
        path = tmp_path / "devices"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Devices(path)

    return read


def test_devices_keep_their_order_and_inherit_by_label(read):
    found = read(CLEAN)
    assert [each.label for each in found.levels("Node1")] == ["dump", "bmc"]
    bmc = found.switches("node1")[1]
    assert bmc.settings == {"password": "50%#;$x=", "ip": "192.0.2.1"}
    assert found.switches("node2")[0].settings["password"] == "own"
    assert found.levels("node3") == []
    assert "own" not in repr(found.levels("node2"))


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
    assert read(text).levels("node1") == read(CLEAN).levels("node1")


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
        ("[a x]\nagent = true\nlevel = first\n", "level must be a whole number"),
        ("[a x]\nagent = true\nlevel = 1 # hunter2\n", "level must be a whole number"),
        (
            "[a x]\nagent = true\nlevel = 1\n[a y]\nagent = false\n",
            "[a y]: level is not set",
        ),
        (
            "[a x]\nagent = true\nlevel = 1\n[a y]\nagent = fence_kdump\nlevel = 1\n",
            "fence_kdump needs a level of its own",
        ),
        (
            "[a x]\nagent = true\nlevel = 1\n[a y]\nagent = true\nlevel = 1\n",
            "[a y]: is the same device as x",
        ),
        ("[a x]\nagent = true\nplug = 7 ; PSU A\n", "plug: a value takes no comment"),
        ("[a x]\nagent = true\nport = 7,19 #left\n", "port: a value takes no comment"),
        ("[a x]\nagent = true\nplug = 7;19\n", "a list needs commas"),
        ("[a x]\nagent = true\nplug = ,\n", "should be a list"),
        (f"[a x]\nagent = true\nplug = {str([*range(17)])[1:-1]}", "more than 16"),
        ("[a x]\nagent = fence_apc_snmp\nplug = 7\nport = 8\n", "plug is set twice"),
        ("[a x]\nagent = fence_apc_snmp\nversion = 1\n", "version must not be set"),
        ("[a x]\nagent = fence_virsh\nmissing-as-off = 1\n", "would count as off"),
        ("[a x]\nagent = true\nnetwork_fencing = yes\n", "would count as off"),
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


def labels(found, host="a"):
    return [[each.label for each in level.devices] for level in found.levels(host)]


def test_levels_are_tried_by_number_and_may_be_shared(read):
    found = read(
        "[* left]\nagent = true\nlevel = 10\n[* right]\nagent = false\nlevel = 10\n"
        "[a left]\nplug = 7\n[a bmc]\nagent = true\nlevel = 2\n[a right]\nplug = 7,8\n"
        "[a dump]\nagent = fence_kdump\nlevel = 1\n"
    )
    assert labels(found) == [["dump"], ["bmc"], ["left", "right:7", "right:8"]]
    assert [each.switches_power for each in found.levels("a")] == [False, True, True]
    assert not any("level" in each.settings for each in found.switches("a"))


@pytest.mark.parametrize(
    ("lines", "plugs"),
    [
        ("plug = 7,19", ["7", "19"]),
        ("port = 7 , 19,", ["7", "19"]),
        ('plug = "7,19"', ["7", "19"]),
        ("plug = 7,19,7", ["7", "19"]),
        ("plug = 7 ; 19\nplug-separator = ;", ["7", "19"]),
        ("plug = 7,19\nseparator = ;", ["7", "19"]),
        ("plug = Outlet #7,Outlet #19", ["Outlet #7", "Outlet #19"]),
        ('plug = "node ; A"', ['"node ; A"']),
    ],
)
def test_each_plug_is_a_device_of_one_level(read, lines, plugs):
    shared = "[* pdu]\nagent = fence_apc_snmp\nip = 192.0.2.1\nport = 1\n"
    (level,) = read(f"{shared}[a pdu]\n{lines}\n").levels("a")
    assert [each.settings["plug"] for each in level.devices] == plugs
    assert not any("port" in each.settings for each in level.devices)


def test_a_false_flag_is_dropped_since_agents_take_it_for_true(read):
    (device,) = read(section("a x", "fence_virsh", missing_as_off="no")).switches("a")
    assert device.settings == {}


NO_POWER = {
    *("ack_manual", "brocade", "cisco_mds", "compute", "crosslink", "evacuate"),
    *("heuristics_ping", "ifmib", "mpath", "ovh", "rcd_serial", "sanbox2", "sbd"),
    "scsi",
}
# Any other setting of Debian's agents says only how to talk to the device.
SELECTORS = {
    *("plug", "switch", "systems_uri", "target", "managed", "suborg", "nodename"),
    *("region", "zone", "project", "plugzonemap", "cloud", "crn", "instance", "uuid"),
    *("resourcegroup", "subscriptionid", "tenantid", "namespace", "kubeconfig"),
    *("auth_url", "openrc", "project_name", "project_domain_name", "tenant_name"),
    *("session_url", "status_file", "vmtype", "vmware_datacenter"),
}
NEVER_SET = {
    *("action", "verbose", "verbose_level", "debug_file", "help", "version", "usage"),
    *("missing_as_off", "network_fencing", "baremetalsolution", "boto3_debug"),
}


def test_each_of_debians_agents_is_refused_or_understood():
    refused, selectors = set(), set()
    for path in Path("/usr/sbin").glob("fence_*"):
        try:
            agent = load_once(path.name)
        except BadInput:
            refused.add(path.name.removeprefix("fence_"))
        else:
            assert agent.parameters, path
            names = set(agent.parameters.values()) - NEVER_SET - {"port_as_ip"}
            selectors |= {*targets.target(agent, dict.fromkeys(names, "x")).selectors}
    assert refused == NO_POWER
    assert selectors == SELECTORS


@pytest.mark.parametrize("name", ["fence_scsi", "fence_ifmib", "fence_sbd"])
@pytest.mark.parametrize("way", ["link", "copy", "wrapper"])
def test_an_agent_that_cuts_no_power_is_refused_by_any_name(read, tmp_path, name, way):
    stock, own = Path("/usr/sbin", name), tmp_path / "fence_own"
    if way == "link":
        own.symlink_to(stock)
    else:
        own.write_text(
            stock.read_text() if way == "copy" else f"#!/bin/sh\nexec {stock}"
        )
        own.chmod(0o700)
    with pytest.raises(BadInput, match="use a BMC or a PDU"):
        read(section("a x", own))


def test_a_script_without_metadata_is_not_run_and_keeps_its_settings(read, tmp_path):
    (script := tmp_path / "switch").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    script.chmod(0o700)
    settings = {"port": "8080", "plug": "7", "ipaddr": "192.0.2.1", "version": "2"}
    (device,) = read(section("a x", script, **settings)).switches("a")
    assert device.settings == settings
    assert not (tmp_path / "ran").exists()


PDU = "fence_apc_snmp\nip = 192.0.2.1\n"
IPMI = "fence_ipmilan\nip = 192.0.2.1\n"
REDFISH = "fence_redfish\nip = 192.0.2.1\nsystems_uri = /redfish/v1/Systems/"


def two_hosts(read, first, second):
    return read(f"[a x]\nagent = {first}\n[b y]\nagent = {second}\n")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (IPMI + "password = one", IPMI + "password = two\nlanplus = 1\ndelay = 5"),
        (IPMI, IPMI + "ipport = 623\nplug = b\nnote = rack 4\nnodename = b"),
        (IPMI, "fence_ipmilan\nport_as_ip = 1\nport = 192.0.2.1"),
        (IPMI, '/usr/sbin/fence_idrac\nipaddr = "192.0.2.1"'),
        (IPMI, REDFISH + "1"),
        ("fence_ilo4\nip = BMC.example.", "fence_ilo4\nip = bmc.example"),
        ("fence_ilo4\nip = 2001:db8::1", "fence_ilo4\nip = [2001:DB8:0::1]"),
        ("fence_ilo4\nip = localhost", "fence_ilo4\nip = 127.0.0.1"),
        (REDFISH + "1", REDFISH + "1/\nusername = other"),
        (REDFISH + "1\nipport = 8443", REDFISH.replace(".1", ".1:8443") + "1"),
        (PDU + "plug = 7,19", PDU + "port = 8, 19\ncommunity = other"),
        (PDU + "plug = 7", PDU + "plug = 07\nipport = 161"),
        (PDU + "plug = 7", "fence_apc\nip = 192.0.2.1\nplug = 1:7"),
        ("true\nip = x\nplug = 7", "true\nipaddr = X\nport = 7\npassword = other"),
        ("fence_kdump", "fence_kdump\nnodename = a\ntimeout = 5"),
    ],
)
def test_two_hosts_cannot_have_one_device(read, first, second):
    with pytest.raises(BadInput, match="is the same device as a's"):
        two_hosts(read, first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PDU + "plug = 7,19", PDU + "plug = 8,20"),
        (REDFISH + "1", REDFISH + "2"),
        (IPMI + "ipport = 6230", IPMI + "ipport = 6231"),
        (IPMI, IPMI + "target = 0x82"),
        ("fence_apc\nip = x\nplug = 7", "fence_apc\nip = x\nplug = 7\nswitch = 2"),
        ("fence_powerman\nip = x\nplug = a", "fence_powerman\nip = x\nplug = b"),
        ("fence_kdump", "fence_kdump"),
        ("true\nip = x\noutlet = 7", "true\nip = x\noutlet = 8"),
        ("true\ntoken = one", "true\ntoken = two"),
    ],
)
def test_two_hosts_may_share_an_address(read, first, second):
    assert two_hosts(read, first, second).hosts == ["a", "b"]


def test_a_fingerprint_follows_the_outlet_and_not_the_login(read):
    def of(lines):
        return read(f"[a x]\nagent = {lines}").switches("a")[0].fingerprint

    # It is stored, so a release that changed it would lose the trust of dead hosts.
    assert of(PDU + "plug = 7") == "27b56e81"
    assert of(PDU + "port = 7\ncommunity = new\npower_wait = 5") == "27b56e81"
    others = [PDU + "plug = 8", PDU + "plug = 7\nipport = 1161", IPMI, REDFISH + "1"]
    assert len({"27b56e81", *map(of, others)}) == 5
