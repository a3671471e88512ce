"""The plug-in enables the panel where Horizon runs."""

import runpy

import pytest

from tests.unit.devstack.node import CONTROLLER, Node


@pytest.mark.parametrize(("more", "panels"), [(",horizon", ["uniserver"]), ("", [])])
def test_the_panel_is_enabled_until_unstack(
    node: Node, more: str, panels: list[str]
) -> None:
    horizon = node.root / "horizon"
    enabled = horizon / "openstack_dashboard/local/enabled"
    enabled.mkdir(parents=True)
    node.env |= {"ENABLED_SERVICES": CONTROLLER + more, "HORIZON_DIR": str(horizon)}

    node.run("stack")
    assert [runpy.run_path(str(e))["PANEL"] for e in enabled.iterdir()] == panels

    node.run("run_phase unstack")
    assert not list(enabled.iterdir())
