import pytest

from tests.lab_ceph.site import CephSite
from tools.benchmarks.qemu_watch import QemuWatch
from tools.labcloud import lab
from tools.labcloud.linux_guest.consoles import ConsoleWatch


@pytest.fixture(scope="session")
def consoles():
    with ConsoleWatch() as watch:
        yield watch


@pytest.fixture(scope="session")
def kept(consoles):
    """The servers that one test leaves to the next, since a boot takes long."""
    servers = []
    yield servers
    CephSite(lab.current(), consoles).delete(servers)


@pytest.fixture
def site(consoles):
    site = CephSite(lab.current(), consoles)
    with QemuWatch(site.watched) as qemu:
        yield site
    site.tidy_up()
    assert not qemu.twice


@pytest.fixture
def servers(site, kept):
    """One valuable server of each kind, all on `site.source`."""
    if not site.adopt(kept):
        site.delete(kept)
        kept[:] = site.boot_each_kind(3, keep=True)
        assert site.adopt(kept)
    return list(kept)
