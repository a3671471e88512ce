"""What tempest is told, and that the commands it is given work."""

import shlex
from pathlib import Path

import pytest

from nova_uniserver.conf import injector
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.sources.injector import InjectorSource
from tests.unit.devstack.node import CHECKOUT, CONTROLLER, Node


@pytest.fixture
def controller(node: Node) -> Node:
    node.env["ENABLED_SERVICES"] = f"{CONTROLLER},tempest"
    node.env["UNISERVER_INJECTOR"] = "empty"
    return node


def command(node: Node, action: str, host: str) -> list[str]:
    (line,) = node.ini("tempest.conf")["uniserver"][f"{action}_command"]
    return [word.replace("{host}", host) for word in shlex.split(line)]


@pytest.mark.parametrize(
    ("before", "after"), [("0", f"{CHECKOUT}"), ("other", f"other {CHECKOUT}")]
)
def test_the_plugin_is_listed_once(controller: Node, before: str, after: str) -> None:
    controller.env["TEMPEST_PLUGINS"] = before

    said = controller.run(
        'run_phase stack install; run_phase stack install; echo "$TEMPEST_PLUGINS"'
    )

    assert said.stdout == f"{after}\n"


def test_without_tempest_its_file_is_left_alone(controller: Node) -> None:
    controller.env["ENABLED_SERVICES"] = CONTROLLER
    before = controller.ini("tempest.conf")
    controller.run("stack")

    assert controller.ini("tempest.conf") == before


@pytest.mark.parametrize("mode", ["off", "weibull"])
def test_no_commands_where_they_would_not_work(controller: Node, mode: str) -> None:
    controller.env["UNISERVER_INJECTOR"] = mode
    controller.run("stack")

    assert controller.ini("tempest.conf") == {
        "service_available": {"nova": ["True"], "uniserver": ["True"]}
    }


@pytest.mark.parametrize(
    ("driver", "unit", "host", "state"),
    [
        ("libvirt", "n-cpu", "alpha", "uniserver/alpha.json"),
        ("fake", "n-cpu-2", "alpha2", "alpha2/uniserver/alpha2.json"),
    ],
)
def test_a_local_host_gets_a_burst_and_is_repaired(
    controller: Node, driver: str, unit: str, host: str, state: str
) -> None:
    controller.env |= {"VIRT_DRIVER": driver, "NUMBER_FAKE_NOVA_COMPUTE": "2"}
    controller.env["ENABLED_SERVICES"] += ",n-cpu"
    controller.run("stack")
    settings = injector.settings(controller.options(unit))
    assert settings
    source = InjectorSource(settings, lambda: Margins.NOMINAL)
    cursor = source.read(None, 0).cursor
    state_file = controller.root / "data/nova" / state
    state_file.touch()

    assert controller.attempt(*command(controller, "inject", host)).returncode == 0
    source.read(source.read(cursor, 10).cursor, 20)
    assert source.totals()[0].count >= 100
    files = controller.root.glob("data/uniserver/*.values")
    assert [file for file in files if file.read_text()] == [settings.values_file]

    assert controller.attempt(*command(controller, "repair", host)).returncode == 0
    assert not state_file.exists()
    assert settings.values_file.read_text() == ""
    assert controller.calls("systemctl")[-2:] == [
        f"stop devstack@{unit}.service",
        f"start devstack@{unit}.service",
    ]


def test_another_nodes_host_is_reached_by_ssh(
    controller: Node, compute_node: Node
) -> None:
    compute_node.env["UNISERVER_INJECTOR"] = "empty"
    compute_node.run("stack")
    controller.run("stack")
    # On real nodes the two directories have the same path.
    controller.program(
        "ssh",
        "[[ ${*: -2:1} == beta ]] && line=${!#} && "
        'bash -c "${line//\\/alpha\\///beta/}"',
    )

    assert controller.attempt(*command(controller, "inject", "beta")).returncode == 0

    values = Path(compute_node.options("n-cpu").uniserver_injector.values_file)
    assert values.read_text() == "1\n" * 100


def test_a_node_without_the_injector_does_not_pass_the_call_on(
    controller: Node,
) -> None:
    controller.run("stack")
    controller.program("ssh", 'echo ssh once >>"$ROOT/calls"; bash -c "${!#}"')

    result = controller.attempt(*command(controller, "inject", "beta"))

    assert result.returncode == 1
    assert "beta was not stacked with UNISERVER_INJECTOR=empty" in result.stderr
    assert controller.calls("ssh") == ["once"]


@pytest.mark.parametrize("host", ["", "-v", "../alpha", "two words"])
def test_a_name_that_no_host_has(controller: Node, host: str) -> None:
    controller.run("stack")

    result = controller.attempt(*command(controller, "repair", host))

    assert result.returncode == 1
    assert "is not a host's name" in result.stderr
    assert not controller.calls("ssh")
