"""PCIe errors that a guest or a driver can cause do not count, in either source."""

import pytest

from tests import command
from tests.unit.sources.polling import Host

pytestmark = pytest.mark.usefixtures("patient")
ROOT, PORT, CARD = "0000:00:01.0", "0000:02:00.0", "0000:03:00.0"
AUDIO, VF, OTHER = "0000:03:00.1", "0000:03:02.0", "0000:04:00.0"
# The kernel's name of each kind, with its file, and rasdaemon's name.
KINDS = {
    "BadTLP": ("correctable", "Bad TLP"),
    "NonFatalErr": ("correctable", "Advisory Non-Fatal"),
    "HeaderOF": ("correctable", "BIT15"),
    "UnsupReq": ("nonfatal", "Unsupported Request"),
    "CmpltAbrt": ("nonfatal", "Completer Abort"),
    "ACSViol": ("nonfatal", "BIT21"),
    "CmpltTO": ("nonfatal", "Completion Timeout"),
    "DLP": ("fatal", "Data Link Protocol"),
    "": ("fatal", ""),
}
FILES = {
    "correctable": ("COR", "Corrected"),
    "nonfatal": ("NONFATAL", "Uncorrected (Non-Fatal)"),
    "fatal": ("FATAL", "Uncorrected (Fatal)"),
}


class Bus:
    """Reports each error as the kernel does: in sysfs, and to rasdaemon."""

    def __init__(self, root, ras):
        self.root, self.ras, self.reports = root, ras, []
        self.devices = root / "bus/pci/devices"
        self.devices.mkdir(parents=True)
        below = [f"{ROOT}/{PORT}/{each}" for each in (CARD, AUDIO, VF)]
        for path in (ROOT, f"{ROOT}/{PORT}", *below, f"{ROOT}/{OTHER}"):
            (folder := root / "devices/pci0000:00" / path).mkdir(parents=True)
            (self.devices / folder.name).symlink_to(folder)
            self.write(folder.name)
        (self.devices / VF / "physfn").symlink_to(f"../{CARD}")

    def bind(self, device, driver):
        (link := self.devices / device / "driver").unlink(missing_ok=True)
        link.symlink_to(self.root / "bus/pci/drivers" / driver)

    def report(self, device, *kinds):
        file = KINDS[kinds[0]][0]
        self.reports.append((device, file, kinds))
        self.write(device)
        names = ", ".join(KINDS[each][1] for each in kinds)
        header = " TLP Header: 40000001 0000000f 00000000 00000000" * (
            file == "nonfatal"
        )
        self.ras.add(
            "aer_event",
            dev_name=device,
            err_type=FILES[file][1],
            err_msg=names + header,
        )

    def write(self, device):
        for file, (total, _) in FILES.items():
            own = [kinds for d, f, kinds in self.reports if (d, f) == (device, file)]
            lines = [f"{k} {sum(k in each for each in own)}\n" for k in KINDS if k]
            text = "".join(lines) + f"TOTAL_ERR_{total} {len(own)}\n"
            (self.devices / device / f"aer_dev_{file}").write_text(text)


@pytest.fixture
def bus(tmp_path, ras):
    return Bus(tmp_path, ras)


@pytest.fixture(params=["aer", "rasdaemon"])
def host(request, tmp_path, bus):
    return Host(tmp_path, request.param)


def counted(host, bus, device):
    """The kinds of error that count on this device."""
    found = []
    for kind in KINDS:
        bus.report(device, kind)
        found += [kind] * sum(host.poll().values())
    return found


def test_a_refused_request_counts_on_no_device(host, bus):
    assert counted(host, bus, CARD) == ["BadTLP", "CmpltTO", "DLP", ""]


def test_a_report_with_a_real_error_among_its_kinds_counts_once(host, bus):
    bus.report(CARD, "UnsupReq", "CmpltAbrt")
    bus.report(CARD, "UnsupReq", "CmpltTO")
    assert host.poll() == {f"pcie uncorrected {CARD}": 1}


def test_a_guest_with_a_card_can_cause_anything_on_its_link(host, bus):
    bus.bind(CARD, "vfio-pci")
    assert {
        each: counted(host, bus, each) for each in (CARD, AUDIO, PORT, ROOT, OTHER)
    } == {
        CARD: [],
        AUDIO: [],
        PORT: [],
        ROOT: ["BadTLP", "DLP"],
        OTHER: ["BadTLP", "CmpltTO", "DLP", ""],
    }


@pytest.mark.parametrize("share", ["virtual function", "mediated device"])
def test_a_guest_with_a_share_of_a_card_cannot_disturb_its_link(host, bus, share):
    if share == "virtual function":
        bus.bind(VF, "mlx5_vfio_pci")
    else:
        (folder := bus.devices.joinpath(CARD).resolve() / "uuid").mkdir()
        (bus.root / "bus/mdev/devices").mkdir(parents=True)
        (bus.root / "bus/mdev/devices/uuid").symlink_to(folder)
    assert counted(host, bus, CARD) == counted(host, bus, PORT) == ["BadTLP", "DLP"]


def test_a_guest_that_leaves_before_the_poll_leaves_no_errors(host, bus):
    bus.bind(CARD, "vfio-pci")
    host.poll()
    bus.report(CARD, "DLP")
    bus.bind(CARD, "nvme")
    assert [host.poll(), host.poll()] == [{}, {}]
    bus.report(CARD, "DLP")
    assert host.poll() == {f"pcie uncorrected {CARD}": 1}


def test_errors_that_may_be_the_cards_own_raise_an_alert(tmp_path, bus):
    bus.bind(CARD, "vfio-pci")
    host = Host(tmp_path, "aer")
    bus.report(CARD, "UnsupReq")
    assert (host.poll(), host.conditions) == ({}, {})
    bus.report(CARD, "DLP")
    host.poll()
    assert (host.poll(), host.conditions) == ({}, {"passthrough_errors": False})


@pytest.mark.parametrize(("kind", "news"), [("UnsupReq", 0), ("CmpltTO", 1)])
def test_a_released_cursor_of_totals_brings_true_news_only(tmp_path, bus, kind, news):
    for _ in range(3):
        bus.report(CARD, "CmpltTO")
    host = Host(tmp_path, "aer")
    host.cursors = {"aer": {f"{CARD}/aer_dev_nonfatal": 3}}
    bus.report(CARD, kind)
    assert [sum(host.poll().values()) for _ in range(2)] == [news, 0]


def test_the_totals_leave_them_out_too(bus, ras):
    bus.report(CARD, "UnsupReq")
    bus.report(OTHER, "DLP")
    done = command.run("errors", "--sysfs-root", bus.root, "--rasdaemon-db", ras.path)
    assert [row["part"] for row in done.result if row["count"]] == [OTHER]
