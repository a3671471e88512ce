"""What sysfs says about how a disk is attached, which smartctl does not tell."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from nova_uniserver.sources import sysfs
from nova_uniserver.sources.base import SourceError

_NVME = re.compile(r"nvme\d+")


class Attachment:
    def __init__(self, sysfs_root: Path, device: Sequence[str]) -> None:
        """The device is given as smartctl's arguments."""
        name = Path(os.path.realpath(device[0])).name
        controller = _NVME.match(name)
        self._nvme, self._typed = bool(controller), len(device) > 1
        self._folder = sysfs_root / (
            f"class/nvme/{controller[0]}" if controller else f"block/{name}/device"
        )

    def is_remote(self) -> bool:
        """Tell whether it is a volume over iSCSI, Fibre Channel or NVMe-oF."""
        fabric = self._text("transport") in ("tcp", "rdma", "fc", "loop")
        return fabric or self._is_below(r"session\d+|rport-[^/]+")

    def is_offline(self) -> bool:
        """Tell whether the kernel has given the device up."""
        return self._text("state") in ("offline", "dead")

    def is_direct(self) -> bool:
        """Tell whether smartctl's commands surely reach the disk, by its only path.

        With a type given, smartctl reports an ATA command that it may not send in the
        same words as one that has failed.
        """
        ata = self._is_below(r"ata\d+") and not self._typed
        return ata or (self._nvme and not self.is_remote())

    def _is_below(self, parent: str) -> bool:
        return bool(re.search(f"/({parent})/", os.path.realpath(self._folder)))

    def _text(self, name: str) -> str:
        with contextlib.suppress(SourceError):
            return sysfs.text(self._folder / name).strip()
        return ""
