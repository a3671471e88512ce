"""nova-uniserver demo"""

import argparse
import importlib.util
import logging
from pathlib import Path
from typing import Any

from nova_uniserver.cli import output
from nova_uniserver.exception import BadInput, check_known

_NEEDED = ("nova", "placement", "wsgi_intercept")


class Demo(output.Table):
    """Watch a failing host save its servers, on a Nova inside this process."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            "--errors",
            metavar="FILE",
            type=Path,
            help="an error log, as for replay, in place of the injector",
        )
        parser.add_argument(
            "--host", metavar="NAME", help="the host in that log whose errors to play"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        path, host = parsed_args.errors, parsed_args.host
        if (path is None) != (host is None):
            raise BadInput("--errors and --host go together")
        log = None
        if path:
            from nova_uniserver.simulation.replay import errorlog

            log = errorlog.read(path)
            check_known(host, log, f"--host: {path} has no rows for")
            if not log[host]:
                raise BadInput(f"--host: {path} has no errors of {host!r} to play")
        if not all(map(importlib.util.find_spec, _NEEDED)):
            raise BadInput("the demo needs Nova: pip install 'nova-uniserver[demo]'")
        if not self.app.options.debug:
            # Nova's log would hide the events that the demo prints.
            logging.disable()
        # Nova takes seconds to import, and the other commands do without it.
        from nova_uniserver.demo import story

        try:
            rows = story.Story(self._tell, host or "", log[host] if log else ()).run()
        except Exception:
            # The cause is reported through the log.
            logging.disable(logging.NOTSET)
            raise
        return story.Row._fields, rows

    def _tell(self, sentence: str) -> None:
        print(sentence, file=self.app.stderr, flush=True)
