"""Writes as root through Nova's own privsep context, which rootwrap already allows."""

import importlib.util
from pathlib import Path

#: Ocata has no such context, and `assess` runs without any Nova.
AVAILABLE = all(map(importlib.util.find_spec, ("nova", "nova.privsep")))


def write_file(path: Path, content: str) -> None:
    """Write the file with CAP_SYS_ADMIN. The kernel's refusal arrives as an OSError."""
    import nova.privsep.path

    nova.privsep.path.writefile(str(path), "w", content)
