"""A server's name stays text in the Markdown of an incident."""

from unittest import mock

import pytest

from nova_uniserver.cli import fleet
from nova_uniserver.policy.incidents import Impact, Incident, Outcome, Role
from nova_uniserver.status import incidents
from tests import command


@pytest.mark.parametrize(
    ("name", "span"),
    [
        ("@ops www.example.org _a_ ~b~ &lt;", "`@ops www.example.org _a_ ~b~ &lt;`"),
        ("`a`` @ops", "``` `a`` @ops ```"),
        ('it\'s "a" \\ |\n@ops', '`it\'s "a" \\ \\|\\n@ops`'),
        ("it's @ops ", "` it's @ops  `"),
    ],
)
def test_each_mention_of_a_name_is_a_code_span(name, span):
    moved = Impact("s", Role.DRAINED, name, outcome=Outcome.LIVE_MIGRATED, ended=5)
    report = incidents.report(Incident("id", "a", 1, servers=(moved,)), 9)
    with (
        mock.patch.object(fleet.FleetCommand, "connect"),
        mock.patch.object(incidents, "incident", return_value=report),
    ):
        text = command.run("incident", "show", "a", form="table").stdout
    assert text.count(span) == text.count("@ops") == 2
