"""Runs nova-uniserver inside the test's process."""

import dataclasses
import io
import json
import logging
from unittest import mock

from nova_uniserver.cli.app import App


@dataclasses.dataclass
class Done:
    status: int
    stdout: str
    messages: list[str]

    @property
    def result(self):
        return json.loads(self.stdout)


def run(*words, form="json"):
    messages = []

    def note(message, *values):
        messages.append(str(message) % values if values else str(message))

    app = App()
    app.stdout, app.configure_logging = io.StringIO(), lambda: None
    app.LOG = mock.Mock(error=note)
    with mock.patch.object(
        logging.getLogger("nova_uniserver.cli.errors"), "warning", note
    ):
        status = app.run([*map(str, words), "-f", form])
    return Done(status, app.stdout.getvalue(), messages)
