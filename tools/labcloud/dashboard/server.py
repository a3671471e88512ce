"""Installs the panel into Horizon as the manual says, and runs that on control."""

import shutil
import socket
import sysconfig
from pathlib import Path

from tools.labcloud.control import Control, answers
from tools.labcloud.plan import ROOT, Plan

SERVICE, PANEL = "horizon", "admin/uniserver/"
_LOCAL = Path(sysconfig.get_path("purelib"), "openstack_dashboard/local")
_SETTINGS = {"DJANGO_SETTINGS_MODULE": "openstack_dashboard.settings"}


def start(plan: Plan) -> str:
    """Start Horizon, and return its address on the machine's loopback interface."""
    control = Control(plan)
    control.stop(SERVICE)
    _install(control)
    with socket.create_server(("127.0.0.1", 0)) as outside:
        port, descriptor = outside.getsockname()[1], outside.fileno()
        serve = ["python", "-m", "tools.labcloud.wsgi", f"{__package__}.wsgi"]
        control.spawn(SERVICE, [*serve, str(port), str(descriptor)], None, [descriptor])
    control.await_service(SERVICE, lambda: answers(port))
    return f"http://127.0.0.1:{port}/"


def _install(control: Control) -> None:
    local, plan = control.home / SERVICE, control.plan
    if not local.exists():
        shutil.copytree(_LOCAL, local)
        # Only the control node sees this, so the virtual environment stays as it is.
        control.run(["mount", "--bind", local, _LOCAL])
    for each in (ROOT / "nova_uniserver/dashboard/enabled").glob("_[0-9]*.py"):
        shutil.copy(each, local / "enabled")
    settings = {
        "SECRET_KEY": plan.secret(SERVICE),
        "ALLOWED_HOSTS": ["127.0.0.1", "localhost"],
        "OPENSTACK_KEYSTONE_URL": plan.url("keystone"),
        "OPENSTACK_ENDPOINT_TYPE": "internalURL",
        "CACHES": {
            "default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}
        },
        "TIME_ZONE": "UTC",
        "STATIC_ROOT": "/run/horizon",
        "COMPRESS_OFFLINE": True,
        "AVAILABLE_THEMES": [("default", "Default", "themes/default")],
        "LOGGING": {
            "version": 1,
            "handlers": {"log": {"class": "logging.StreamHandler"}},
            "root": {"handlers": ["log"], "level": "WARNING"},
            "disable_existing_loggers": False,
        },
    }
    text = "".join(f"{name} = {value!r}\n" for name, value in settings.items())
    (local / "local_settings.py").write_text(text)
    for words in (["collectstatic", "--noinput"], ["compress", "--force"]):
        control.run(["django-admin", *words], SERVICE, _SETTINGS)
