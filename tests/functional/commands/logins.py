"""Runs commands as users with other roles, and loads policy files into the APIs."""

from pathlib import Path
from unittest import mock

import webob.dec
from nova import policy as nova_policy
from oslo_config import cfg
from oslo_policy import opts, policy

from nova_uniserver.cli import fleet
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.conf.auth import Access
from nova_uniserver.demo import endpoints
from tests import command

ETC = Path(__file__).parents[3] / "etc/nova"
NOVA_POLICY = ETC / "nova-uniserver-reader-policy.yaml"
PLACEMENT_POLICY = ETC / "nova-uniserver-reader-placement-policy.yaml"
#: The project whose readers see the fleet.
OPERATORS = "0f5c2e7d9b1a4c36a8e4d27b6c913f50"


def add_readers(monkeypatch):
    """Give the user "reader" no other role, in the clouds that start afterwards."""
    # Placement's fixture switches this default off for the rest of the process.
    opts.set_defaults(cfg.CONF, enforce_new_defaults=True)
    authenticated = endpoints.Endpoints._authenticated

    def with_readers(apis, service, app):
        def demote(request):
            if request.headers["X-User-Id"] == "reader":
                request.headers["X-Roles"] = "reader"
            return app

        return authenticated(apis, service, webob.dec.wsgify(demote))

    monkeypatch.setattr(endpoints.Endpoints, "_authenticated", with_readers)


def rules(file):
    return file.read_text().replace("PROJECT_ID", OPERATORS)


def load_reader_policy():
    from placement import policy as placement_policy

    for service, file in (
        (nova_policy, NOVA_POLICY),
        (placement_policy, PLACEMENT_POLICY),
    ):
        load(service, policy.Rules.load(rules(file)))


def load(service, more):
    service._ENFORCER.load_rules()
    service._ENFORCER.set_rules(more, overwrite=False, use_conf=False)


def api(user, project=None):
    return ComputeApi(Access(endpoints.login(user, project)))


def run_fully(login, *words):
    with mock.patch.object(fleet.FleetCommand, "connect", lambda *_: login):
        return command.run(*words)


def run(login, *words):
    """Run a command, and return its exit status with its rows or its message."""
    done = run_fully(login, *words)
    return done.status, "".join(done.messages) or done.result
