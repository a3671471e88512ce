"""The arguments of the commands that a host carries out."""

from unittest import mock

import pytest

from nova_uniserver.cli import local
from nova_uniserver.cli.app import App
from tests import command


@pytest.mark.parametrize(
    ("words", "host"),
    [
        ("node1 --for 15m unreliable", "node1"),
        ("node1 unreliable --for 15m", "node1"),
        ("--for 15m node1 unreliable", "node1"),
        ("unreliable --for 15m", None),
    ],
)
def test_an_option_may_stand_anywhere(words, host):
    given = local.Drill(App(), None).get_parser("drill").parse_args(words.split())
    assert (given.host, given.state, given.duration) == (host, "unreliable", "15m")


def test_a_configuration_file_for_a_named_host_is_refused(tmp_path):
    with mock.patch.object(local.Reset, "remote") as remote:
        done = command.run("reset", "node1", "--config-file", tmp_path)
    assert (done.status, remote.called) == (1, False)
    assert "--config-file" in done.messages[0]
