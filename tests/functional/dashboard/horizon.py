"""Horizon in this process, for users of the embedded cloud, without a browser."""

import datetime
import functools
import sys
import types
from unittest import mock

from lxml import html

from nova_uniserver.dashboard import enabled
from nova_uniserver.demo import endpoints

PANEL = "/admin/uniserver/"
_IDENTITY_VERSION = "openstack_dashboard.api.keystone.get_identity_api_version"


@functools.cache
def start():
    import django
    from django.conf import settings
    from openstack_dashboard.local import enabled as local_enabled

    local = types.ModuleType("local.local_settings")
    vars(local).update(
        {
            "SECRET_KEY": "none",
            "ALLOWED_HOSTS": ["testserver"],
            "CACHES": {
                "default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
            },
            "COMPRESS_ENABLED": False,
            "COMPRESS_PRECOMPILERS": (),
            "LOGGING_CONFIG": None,
            "OPENSTACK_KEYSTONE_URL": endpoints.KEYSTONE,
            "TIME_ZONE": "UTC",
        }
    )
    with (
        mock.patch.object(local_enabled, "__path__", enabled.__path__),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.dict(
            "os.environ", DJANGO_SETTINGS_MODULE="openstack_dashboard.settings"
        ),
    ):
        sys.modules[local.__name__] = local
        assert settings.SECRET_KEY == "none"
        django.setup()


def user(name, role):
    from openstack_auth.user import User

    where = {"interface": "public", "region": "RegionOne"}
    expires = datetime.datetime(2999, 1, 1, tzinfo=datetime.UTC)
    return User(
        id=name,
        user=name,
        project_id=name,
        project_name=name,
        token=types.SimpleNamespace(
            id=f"{name}:{name}", expires=expires, project={"id": name, "name": name}
        ),
        roles=[{"name": role}],
        service_catalog=[
            {"type": kind, "endpoints": [{**where, "url": url}]}
            for kind, url in endpoints.ENDPOINTS.items()
        ],
        authorized_tenants=[],
        endpoint=endpoints.KEYSTONE,
        enabled=True,
    )


class Visitor:
    def __init__(self, name=endpoints.ADMIN, role="admin"):
        from django import test

        start()
        self._client, self._user = test.Client(), (name, role)

    def request(self, page, data=None):
        def get_user(request):
            return user(*self._user)

        with (
            mock.patch("django.contrib.auth.middleware.get_user", get_user),
            mock.patch("openstack_auth.utils.get_user", get_user),
            # The menu asks Keystone, whose stand-in only issues tokens.
            mock.patch(_IDENTITY_VERSION, lambda request: (3, 0)),
        ):
            if data is None:
                return self._client.get(PANEL + page)
            return self._client.post(PANEL + page, data)

    def page(self, page=""):
        response = self.request(page)
        assert response.status_code == 200, response.content
        return html.fromstring(response.content)

    def rows(self, page, table):
        """The texts of each row's cells."""
        found = self.page(page).xpath(f"//table[@id='{table}']/tbody/tr[@id]")
        return [[cell.text_content().strip() for cell in row] for row in found]

    def order(self, page, **fields):
        """Whether the form is accepted."""
        status = self.request(page, fields).status_code
        assert status in (200, 302)
        return status == 302
