"""Who gets which secret, and what it allows."""

import json
import stat

import pytest

from nova_uniserver.conf import auth
from tests.unit.devstack.keystone import PASSWORD, Keystone
from tests.unit.devstack.node import CHECKOUT, CONTROLLER, Node


def test_all_services_log_in_but_the_host_has_no_password(
    node: Node, keystone: Keystone
) -> None:
    trace = node.run("stack")

    host, scheduler = node.options("n-cpu"), node.options("n-sch")
    recovery = node.options("uniserver-recovery")
    assert host.uniserver_auth.auth_type == "v3applicationcredential"
    assert scheduler.uniserver_auth.auth_type == "password"
    assert recovery.uniserver_auth.auth_type == "password"
    for options in (host, scheduler, recovery):
        assert auth.access(options).session.get_user_id() == "u1"

    # The part that neither the shell nor oslo.config would write in another way.
    telltale = PASSWORD.split("*")[-1]
    (holder,) = [name for name, text in node.files().items() if telltale in text]
    assert holder == "etc/nova-uniserver-scheduler.conf"
    assert stat.S_IMODE((node.root / holder).stat().st_mode) == 0o600
    (credential,) = keystone.credentials.values()
    assert "\n+" in trace.stderr
    for secret in (telltale, credential["secret"]):
        assert secret not in trace.stdout + trace.stderr


def test_the_user_is_an_admin_but_no_service(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    node.run("stack")

    assert node.calls("user") == [f"uniserver {PASSWORD} Default"]
    assert node.calls("role") == ["admin uniserver service Default Default"]


def test_each_node_has_its_own_credential_with_the_shipped_rules(
    node: Node, compute_node: Node, keystone: Keystone
) -> None:
    node.run("stack")
    compute_node.run("stack")

    shipped = CHECKOUT / "etc/nova/nova-uniserver-access-rules.json"
    under_devstack = [
        rule | {"path": f"/{rule['service']}{rule['path']}"}
        for rule in json.loads(shipped.read_text())
    ]
    assert [
        (each["name"], each["access_rules"]) for each in keystone.credentials.values()
    ] == [("devstack-alpha", under_devstack), ("devstack-beta", under_devstack)]


def test_every_api_that_sees_a_hosts_token_knows_its_type(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    node.run("stack")

    for name, service_type in {
        "nova": "compute",
        "placement": "placement",
        "neutron": "network",
        "glance": "image",
        "cinder": "block-storage",
    }.items():
        group = node.ini(f"{name}.conf")["keystone_authtoken"]
        assert group["service_type"] == [service_type]
        assert group["service_token_roles_required"] == ["True"]


def test_a_devstack_with_tls_gives_its_ca(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    bundle = node.root / "data/ca-bundle.pem"
    bundle.touch()
    node.run("stack")

    assert node.options("n-sch").uniserver_auth.cafile == str(bundle)


def test_a_compute_node_whose_login_is_refused_says_why(compute_node: Node) -> None:
    compute_node.env["SERVICE_PASSWORD"] = "another"

    assert "The controller needs this plug-in too" in compute_node.refusal("stack")
    assert not list(compute_node.root.glob("systemd/*"))


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("[]", "would be unlimited"),
        ("[", "line 1"),
        ('[{"service": "image", "method": "GET", "path": "/"}]', "list of rules"),
    ],
)
def test_bad_rules_give_no_credential(
    node: Node, keystone: Keystone, rules: str, cause: str
) -> None:
    (node.root / "rules.json").write_text(rules)
    node.env["UNISERVER_ACCESS_RULES"] = "rules.json"

    said = node.refusal("stack")
    assert "rules.json: " in said
    assert cause in said
    assert not keystone.credentials
