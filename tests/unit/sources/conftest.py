from pathlib import Path

import pytest

from nova_uniserver.sources import reader
from tests.unit.sources.disks import Disks
from tests.unit.sources.ras import Ras
from tests.unit.sources.sysfs import Sysfs


@pytest.fixture
def sysfs(tmp_path: Path) -> Sysfs:
    return Sysfs(tmp_path)


@pytest.fixture
def ras(tmp_path: Path) -> Ras:
    return Ras(tmp_path / "ras.db")


@pytest.fixture
def disks(tmp_path: Path) -> Disks:
    return Disks(tmp_path)


@pytest.fixture
def patient(monkeypatch: pytest.MonkeyPatch) -> None:
    """Each poll waits for all its sources, however slow the machine."""
    monkeypatch.setattr(reader, "GRACE", 60)
