"""Adds the device through which a guest's kernel reports a panic."""

from lxml import etree  # type: ignore[import-untyped]

# On POWER and s390 a guest reports a panic without a device, and libvirt ends its QEMU.
# ARM's device needs libvirt 9.1, and would keep a guest from moving to an older host.
_ARCHITECTURES = ("x86_64", "i686")


def add(xml: str, host_architecture: str) -> str:
    """Return a domain's XML with the device, or unchanged if it must have none.

    libvirt itself resets the guest at a panic. A stopped service, or a host with stock
    Nova, thus never leaves a guest down that would have rebooted without the device.
    """
    domain = etree.fromstring(xml)
    architecture = domain.xpath("string(os/type/@arch)") or host_architecture
    if (
        domain.get("type") not in ("kvm", "qemu")
        or architecture not in _ARCHITECTURES
        # QEMU cannot reset a guest with encrypted memory.
        or domain.xpath("launchSecurity | on_crash | devices/panic")
        # A panic fires the watchdog, and a reset would forestall the chosen action.
        or domain.xpath("devices/watchdog[@action != 'reset']")
    ):
        return xml
    etree.SubElement(domain, "on_crash").text = "restart"
    etree.SubElement(domain.find("devices"), "panic", model="isa")
    return str(etree.tostring(domain, encoding="unicode"))
