"""Keeps an unshelved server from booting a root disk that was only partly copied.

libvirt's driver takes any disk that exists for a whole one, and Nova then deletes the
snapshot. So a disk is marked in the server's system metadata while it is being made.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from nova import exception

# The snapshot that the disk is being made from. No guest has run on such a disk.
_MARK = "uniserver_partial_disk"


@contextlib.contextmanager
def marked(driver: Any, context: Any, instance: Any) -> Iterator[None]:
    """Discard what an earlier try has left, and mark the disk that is made inside."""
    discard(driver, context, instance)
    snapshot = _snapshot(instance)
    if not snapshot or _exists(driver, instance):
        yield
        return
    instance.system_metadata[_MARK] = snapshot
    instance.save()
    yield
    del instance.system_metadata[_MARK]
    instance.save()


def discard(driver: Any, context: Any, instance: Any) -> None:
    """Remove the server's root disk if it is marked. Its snapshot has all the data."""
    snapshot = _snapshot(instance)
    if not snapshot or instance.system_metadata.get(_MARK) != snapshot:
        return
    driver.cleanup(context, instance, [], destroy_disks=True, destroy_vifs=False)
    # The driver only logs that it cannot remove a disk.
    if _exists(driver, instance):
        raise exception.InvalidDiskInfo(reason="a partial root disk cannot be removed")


def _snapshot(instance: Any) -> str | None:
    if instance.vm_state != "shelved_offloaded":
        return None
    snapshot: str | None = instance.system_metadata.get("shelved_image_id")
    return snapshot


def _exists(driver: Any, instance: Any) -> bool:
    return bool(driver.image_backend.by_name(instance, "disk").exists())
