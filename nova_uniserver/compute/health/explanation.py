"""All that a host's verdict rests on, for `explain`."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from nova_uniserver.compute.health.pages import PageRetirer
from nova_uniserver.policy import prediction
from nova_uniserver.policy.errors import Component, Condition
from nova_uniserver.policy.health import judgement as policy
from nova_uniserver.policy.health.history import ErrorHistory
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.sources.base import encode_conditions

_MAX_BINS = 1000


def conditions(holding: Iterable[Condition]) -> list[dict[str, Any]]:
    """Return each condition as plain values, and failing ones first."""
    return encode_conditions(sorted(holding, key=lambda each: not each.failing))


def pages(health: Health, retirer: PageRetirer) -> dict[str, Any]:
    """Return who retires pages, and the retired, refused and waiting pages."""
    return {"pages_retired_by": retirer.retirer} | {
        f"{status}_pages": {f"{p.address:#x}": p.part or "(unknown)" for p in found}
        for status, found in retirer.status(health.faults.pages).items()
    }


def cells_by_part(health: Health) -> dict[str, int]:
    """Return how many faulty cells each part has, the part with the most first."""
    parts = (each.part or "(unknown)" for each in health.faults.cells)
    return dict(collections.Counter(parts).most_common())


def suspect_parts(health: Health) -> list[dict[str, Any]]:
    return [dataclasses.asdict(each) for each in health.suspect_parts]


def components(
    health: Health, now: float, settings: HealthSettings
) -> dict[str, dict[str, Any]]:
    """Return the counts and risk of memory, and of each other component with errors."""
    bins = min(math.ceil(settings.predictor.memory / settings.bin_width), _MAX_BINS)
    found = {}
    for component in Component:
        history = health.histories.get(component, ErrorHistory())
        counts = prediction.bin_counts(history.samples, now, settings.bin_width, bins)
        recent = any(counts) or history.first_uncorrected is not None
        if recent or component is Component.MEMORY:
            verdict = policy.predict(health, component, now, settings)
            found[component.value] = {
                "counts": counts,
                "tolerance": settings.tolerances.get(component, 1),
                "slope": verdict.slope,
                "case": verdict.case,
                "risk": verdict.risk,
                "first_uncorrected": history.first_uncorrected,
                "parts": {
                    part or "(unknown)": count
                    for part, count in history.errors_by_part(
                        now, settings.predictor.memory
                    ).items()
                },
            }
    return found
