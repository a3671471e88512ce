"""A fake machine's power switch and list of guests, as files for agents and probes."""

import shlex
from collections.abc import Iterable
from pathlib import Path

AGENT = Path(__file__).with_name("fence_machine")


class FakeBmc:
    def __init__(self, directory: Path, host: str) -> None:
        self.host, self.path = host, directory / "bmcs" / host
        self.path.mkdir(parents=True, exist_ok=True)
        self._power, self._guests = self.path / "on", self.path / "guests"

    @property
    def on(self) -> bool:
        return self._power.exists()

    @property
    def fences(self) -> int:
        """The number of times that an agent has cut its power."""
        log = self.path / "switched"
        return len(log.read_text().split()) if log.exists() else 0

    def switch_on(self) -> None:
        self._power.touch()
        self._guests.touch()

    def show(self, guests: Iterable[str]) -> None:
        """Set the guests that a probe finds, if the machine answers."""
        if self._guests.exists():
            self._guests.write_text("\n".join(guests))

    def stop_answering(self) -> None:
        self._guests.unlink(missing_ok=True)

    def break_bmc(self) -> None:
        (self.path / "bmc-dead").touch()


def probe_command(directory: Path) -> str:
    return f"cat {shlex.quote(str(directory))}/bmcs/{{host}}/guests"


def devices(bmcs: Iterable[FakeBmc]) -> str:
    """Return the text of a devices file for these machines."""
    return "".join(f"[{p.host} bmc]\nagent = {AGENT}\nbmc = {p.path}\n" for p in bmcs)
