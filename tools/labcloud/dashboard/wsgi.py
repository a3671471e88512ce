"""Horizon with its static files, which Apache would serve."""

from django.conf import settings
from openstack_dashboard import wsgi
from paste.urlmap import URLMap  # type: ignore[import-untyped]
from paste.urlparser import StaticURLParser  # type: ignore[import-untyped]

application = URLMap()
application["/"] = wsgi.application
application[settings.STATIC_URL] = StaticURLParser(settings.STATIC_ROOT)
