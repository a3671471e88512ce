"""Removes our marks from Nova and placement."""

from collections.abc import Iterator
from http import HTTPStatus

from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.exception import Refused

_TRIES = 5


def traits(placement: PlacementApi) -> Iterator[str]:
    """Yields each of our traits once it is gone."""
    for trait in sorted(placement.traits(marks.PREFIX)):
        for provider in placement.providers(trait):
            _strip(placement, provider)
        placement.call("DELETE", f"/traits/{trait}")
        yield trait


def resource_classes(placement: PlacementApi) -> Iterator[str]:
    """Delete each resource class that names our user, and yield its name."""
    for name in sorted(placement.resource_classes(marks.USER_PREFIX)):
        placement.call("DELETE", f"/resource_classes/{name}")
        yield name


def _strip(placement: PlacementApi, provider: str) -> None:
    path = f"/resource_providers/{provider}/traits"
    for tries_left in reversed(range(_TRIES)):
        body = placement.call("GET", path)
        kept = [each for each in body["traits"] if not each.startswith(marks.PREFIX)]
        try:
            placement.call("PUT", path, body | {"traits": kept})
        except Refused as error:
            # Each allocation on it changes its generation.
            if error.status != HTTPStatus.CONFLICT or not tries_left:
                raise
        else:
            return
