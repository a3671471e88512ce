"""The commands that talk to the compute service on this host."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.cli import arguments, output
from nova_uniserver.compute import admin_socket

_TIMES = ("since", "drill_ends", "probation_ends", "first_uncorrected")
_END = "end"


class LocalCommand(output.Card):
    def get_parser(self, prog_name: str) -> Any:
        return arguments.add_config_files(
            super().get_parser(prog_name), "those that nova-compute finds"
        )

    def request(self, given: argparse.Namespace, **message: Any) -> dict[str, Any]:
        """Send a request to the service, and return its answer as flat fields."""
        from nova_uniserver import conf
        from nova_uniserver.compute.health import state_file
        from nova_uniserver.conf import nova

        files = nova.files(given.config_file, "nova-compute")
        # An edit that the service has yet to read must not lock its operator out.
        options = nova.register(conf.load(files, strict=False))
        path = state_file.location(options.state_path, options.host)
        answer = dict(admin_socket.call(path.with_suffix(admin_socket.SUFFIX), message))
        components = answer.pop("components")
        holding = answer.get("conditions", ())
        answer["conditions"] = conditions(holding, given.formatter)
        return _readable(answer) | {
            f"{component}_{name}": value
            for component, facts in components.items()
            for name, value in _readable(facts).items()
        }


def conditions(holding: Iterable[Mapping[str, Any]], form: str) -> list[Any]:
    """Return the conditions as they are for a program, and as lines for a person."""
    if form in ("json", "yaml"):
        return list(holding)
    return [
        f"{each['component']} {each['part']}: {each['code']} "
        f"({'failing' if each['failing'] else 'warning'})"
        for each in holding
    ]


def brief(answer: Mapping[str, Any]) -> output.Fields:
    names = ("host", "state", "since", "reason", "drill_ends", "dry_run")
    return output.fields({name: answer[name] for name in names})


def _readable(facts: Mapping[str, Any]) -> dict[str, Any]:
    def readable(name: str, value: Any) -> Any:
        if name in _TIMES:
            return output.moment(value)
        return float(f"{value:.4g}") if name in ("risk", "slope") and value else value

    return {name: readable(name, value) for name, value in facts.items()}


class Drill(LocalCommand):
    """On a host: rehearse a state for a time. Unless in a dry run, it really drains."""

    def get_parser(self, prog_name: str) -> Any:
        parser = arguments.add_duration(super().get_parser(prog_name), "10m")
        parser.add_argument(
            "state",
            type=str.lower,
            choices=("unreliable", "unavailable", _END),
            help=f"the state, or {_END} to end a drill early",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        state, seconds = parsed_args.state, arguments.seconds(parsed_args.duration)
        command = "end drill" if state == _END else "drill"
        drill = {"command": command, "state": state, "seconds": seconds}
        return brief(self.request(parsed_args, **drill))


class Explain(LocalCommand):
    """On a host: show the errors, risk and thresholds behind its state."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        return output.fields(self.request(parsed_args, command="explain"))


class Reset(LocalCommand):
    """On a host, after its repair: forget its errors and make it Reliable."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        return brief(self.request(parsed_args, command="reset"))
