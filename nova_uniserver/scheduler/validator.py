"""Makes the compute API refuse a bad or misspelt extra spec of ours."""

from typing import Any

from nova.api.validation.extra_specs import base

from nova_uniserver.policy import notices, priority


def register() -> list[Any]:
    return [
        base.ExtraSpecValidator(
            name=priority.EXTRA_SPEC,
            description="How much a server of this flavor matters when hosts fail.",
            value={
                "type": int,
                "description": "The priority. Higher matters more.",
                "min": priority.LOWEST,
                "max": priority.HIGHEST,
            },
        ),
        base.ExtraSpecValidator(
            name=notices.OPT_IN,
            description="Whether servers of this flavor get notices in their metadata.",
            value={"type": bool, "description": "Whether they get notices."},
        ),
        base.ExtraSpecValidator(
            name=notices.SECONDS,
            description="The time between a notice and a migration or an eviction.",
            value={"type": int, "description": "Seconds.", "min": 0},
        ),
    ]
