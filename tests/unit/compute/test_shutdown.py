"""Which ends of shutdown_command are a refusal. No command here shuts anything down."""

import contextlib
from unittest import mock

import pytest

from nova_uniserver.compute import shutdown
from nova_uniserver.exception import BadInput


@pytest.mark.parametrize(
    ("script", "timeout", "begun"),
    [
        ("exit 1", 30, False),
        ("kill -TERM $$", 30, True),
        ("exit 143", 30, True),
        ("sleep 600", 0.01, True),
    ],
)
def test_a_host_that_may_go_down_does_not_refuse(monkeypatch, script, timeout, begun):
    monkeypatch.setattr(shutdown, "_TIMEOUT", timeout)
    monkeypatch.setattr(shutdown.allocations, "consumers", lambda _: [])
    manager = mock.Mock()
    manager.executor.dry_run = False
    manager.settings.shutdown_command = "sh", "-c", script
    manager.driver.list_instances.return_value = []
    with contextlib.nullcontext() if begun else pytest.raises(BadInput):
        shutdown.Shutdown(manager).run()
    manager.agent.expect_shutdown.assert_called_with(begun)
