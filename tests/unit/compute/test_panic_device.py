import pytest
from lxml import etree

from nova_uniserver.compute.guests import panic_device

METADATA = '<metadata><nova:name xmlns:nova="urn:nova">né</nova:name></metadata>'


def domain(kind="kvm", arch="", devices="", more=""):
    return (
        f'<domain type="{kind}">{METADATA}<os><type {arch}>hvm</type></os>{more}'
        f"<devices>{devices}</devices></domain>"
    )


@pytest.mark.parametrize(
    ("xml", "host"),
    [
        (domain(), "x86_64"),
        (domain("qemu", 'arch="x86_64"'), "aarch64"),
        (domain(devices='<watchdog action="reset"/>'), "x86_64"),
    ],
)
def test_an_x86_guest_gets_the_device_and_is_reset_by_libvirt(xml, host):
    result = panic_device.add(xml, host)
    parsed = etree.fromstring(result)
    assert parsed.xpath("devices/panic/@model") == ["isa"]
    assert parsed.findtext("on_crash") == "restart"
    assert METADATA in result
    assert panic_device.add(result, host) == result


@pytest.mark.parametrize(
    ("xml", "host"),
    [
        *((domain(), each) for each in ("aarch64", "ppc64le", "s390x")),
        (domain("qemu", 'arch="aarch64"'), "x86_64"),
        (domain("lxc"), "x86_64"),
        (domain(more='<launchSecurity type="sev"/>'), "x86_64"),
        *(
            (domain(devices=f'<watchdog action="{each}"/>'), "x86_64")
            for each in ("poweroff", "pause", "none")
        ),
    ],
)
def test_other_guests_get_none(xml, host):
    assert panic_device.add(xml, host) == xml
