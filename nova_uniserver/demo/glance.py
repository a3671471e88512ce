"""As much of Glance's API as our services call, over the images of Nova's fixture."""

from typing import Any

import webob
import webob.exc


class Glance:
    def __init__(self, images: dict[str, Any]) -> None:
        self._images = images

    def answer(self, request: Any) -> Any:
        image = request.path.removeprefix("/v2/images").strip("/")
        if not image:
            filters = {k: v for k, v in request.params.items() if k != "limit"}
            views = map(_view, list(self._images.values()))
            found = [each for each in views if filters.items() <= each.items()]
            return webob.Response(json={"images": found})
        if image not in self._images:
            return webob.exc.HTTPNotFound()
        if request.method == "DELETE":
            self._images.pop(image, None)
            return webob.exc.HTTPNoContent()
        return webob.Response(json=_view(self._images[image]))


def _view(image: dict[str, Any]) -> dict[str, Any]:
    """Return an image as Glance shows it. The fixture has its owner as a property."""
    fields = {key: image.get(key) for key in ("id", "name", "status")}
    protected = bool(image.get("protected"))
    return {**image.get("properties", {}), **fields, "protected": protected}
