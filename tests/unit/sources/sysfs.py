"""An EDAC tree in a directory, laid out as the kernel does it."""

import re
from pathlib import Path

#: The AER files there are a real kernel's, from tests/kernel.
CASES = Path(__file__).parent / "cases"
# Each report has two kinds of error, so that adding kinds would be seen.
_COUNTED = re.compile("BadTLP|BadDLLP|DLP|ECRC|TOTAL_ERR_")


class Sysfs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.edac = root / "devices/system/edac"

    def write(self, name: str, value: object) -> None:
        path = self.edac / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n", encoding="utf-8")

    def controller(
        self, number: int = 0, *, ce: int = 0, ue: int = 0, age: int = 1000
    ) -> None:
        """Every error shows at each level, so that adding levels would be seen."""
        self.write(f"mc/mc{number}/seconds_since_reset", age)
        for kind, count in (("ce", ce), ("ue", ue)):
            self.write(f"mc/mc{number}/{kind}_count", count)
            self.write(f"mc/mc{number}/{kind}_noinfo_count", count // 2)
            self.write(f"mc/mc{number}/csrow0/{kind}_count", count - count // 2)
            self.write(f"mc/mc{number}/dimm3/dimm_{kind}_count", count - count // 2)

    def cache(
        self, block: str = "cpu/cpu0/L1-cache", *, ce: int = 0, ue: int = 0
    ) -> None:
        for folder in (block, block.rpartition("/")[0]):
            self.write(f"{folder}/ce_count", ce)
            self.write(f"{folder}/ue_count", ue)

    def dimm(self, label: str, ce: int, number: int = 0, ue: int = 0) -> None:
        """The only one with errors on controller 0."""
        self.write("mc/mc0/ce_count", ce)
        self.write("mc/mc0/ue_count", ue)
        self.write(f"mc/mc0/dimm{number}/dimm_ce_count", ce)
        self.write(f"mc/mc0/dimm{number}/dimm_ue_count", ue)
        self.write(f"mc/mc0/dimm{number}/dimm_label", label)

    def card(
        self, name: str, cor: object = 0, nonfatal: int = 0, fatal: int = 0
    ) -> Path:
        folder = self.root / "bus/pci/devices" / name
        folder.mkdir(parents=True, exist_ok=True)
        for file, count in (
            ("aer_dev_correctable", cor),
            ("aer_dev_nonfatal", nonfatal),
            ("aer_dev_fatal", fatal),
        ):
            kinds = (CASES / file).read_text().split()[::2]
            lines = [f"{k} {count if _COUNTED.match(k) else 0}\n" for k in kinds]
            (folder / file).write_text("".join(lines))
        (folder / "aer_rootport_total_err_cor").write_text(f"{cor}\n")
        return folder
