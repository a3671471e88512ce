"""A held host's word that no guest runs on it, on which its block in Ceph is lifted.

It is in the hypervisor's cpu_info, beside the host's summary. The host writes a new
word again and again, so that a reader can tell a current one from an old one.
"""

import json
import uuid
from collections.abc import Mapping
from typing import Any

_KEY = "uniserver_no_guests"


def attach(cpu_info: str | None) -> str:
    """Return the cpu_info with a new word in it."""
    return json.dumps({**json.loads(cpu_info or "{}"), _KEY: uuid.uuid4().hex})


def read(cpu_info: Mapping[str, Any] | None) -> str:
    """Return the host's last word, or "" if it has given none."""
    return str((cpu_info or {}).get(_KEY, ""))
