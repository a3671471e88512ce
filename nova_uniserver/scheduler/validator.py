"""Makes the compute API refuse a bad or misspelt extra spec of ours."""

from typing import Any

from nova.api.validation.extra_specs import base

from nova_uniserver.policy import priority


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
        )
    ]
