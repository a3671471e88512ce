"""The commands that talk to the compute service of this host, or of a named one."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from nova_uniserver.cli import arguments, fleet, output
from nova_uniserver.compute import admin_socket
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.lifecycle import State

_TIMES = ("since", "drill_ends", "probation_ends", "nominal_until", "first_uncorrected")
_END = "end"


class HostCommand(fleet.FleetCommand, output.Card):
    """A command that a host's own service carries out."""

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        # Otherwise an option after HOST would leave HOST to the argument that follows.
        parser.parse_args = parser.parse_intermixed_args
        if hasattr(self.app, "client_manager"):
            parser.add_argument("host", metavar="HOST")
            parser.set_defaults(config_file=[])
            return parser
        parser.add_argument(
            "host", nargs="?", metavar="HOST", help="(default: this host, as root)"
        )
        return arguments.add_config_files(parser, "those that nova-compute finds")

    def remote(self, parsed_args: argparse.Namespace) -> Mapping[str, Any]:
        """Send the command to the named host, and return its answer."""
        raise NotImplementedError

    def request(self, given: argparse.Namespace, **message: Any) -> dict[str, Any]:
        """Send a request to the service, and return its answer as flat fields."""
        if given.host is None:
            if given.os_cloud:
                raise BadInput("--os-cloud needs the name of a host")
            answer = dict(_call_this_host(given.config_file, message))
        elif given.config_file:
            raise BadInput(
                "--config-file is only for this host; it cannot go with HOST"
            )
        else:
            answer = dict(self.remote(given))
        components = answer.pop("components")
        holding = answer.get("conditions", ())
        answer["conditions"] = conditions(holding, given.formatter)
        suspects = answer.get("suspect_parts", ())
        answer["suspect_parts"] = _suspect_parts(suspects, given.formatter)
        return _readable(answer) | {
            f"{component}_{name}": value
            for component, facts in components.items()
            for name, value in _readable(facts).items()
        }


def _call_this_host(
    config_files: list[str], message: admin_socket.Message
) -> admin_socket.Message:
    from nova_uniserver import conf
    from nova_uniserver.compute.health import state_file
    from nova_uniserver.conf import nova

    files = nova.files(config_files, "nova-compute")
    # An edit that the service has yet to read must not lock its operator out.
    options = nova.register(conf.load(files, strict=False))
    path = state_file.location(options.state_path, options.host)
    return admin_socket.call(path.with_suffix(admin_socket.SUFFIX), message)


def conditions(holding: Iterable[Mapping[str, Any]], form: str) -> list[Any]:
    """Return the conditions as they are for a program, and as lines for a person."""
    if form in ("json", "yaml"):
        return list(holding)
    return [
        f"{each['component']} {each['part']}: {each['code']} "
        f"({'failing' if each['failing'] else 'warning'})"
        for each in holding
    ]


def _suspect_parts(suspects: Iterable[Mapping[str, Any]], form: str) -> list[Any]:
    found = [_readable(each) for each in suspects]
    if form in ("json", "yaml"):
        return found
    return [
        f"{each['component']} {each['part'] or '(unknown)'}: "
        f"{each['uncorrected']} uncorrected since {each['since']}"
        for each in found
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


class Drill(HostCommand):
    """Have a host rehearse a state for a time. Unless in a dry run, it is drained."""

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

    def remote(self, parsed_args: argparse.Namespace) -> Mapping[str, Any]:
        from nova_uniserver.status import controls

        word, seconds = parsed_args.state, arguments.seconds(parsed_args.duration)
        state = State.RELIABLE if word == _END else State(word)
        api = self.connect(parsed_args)
        return controls.drill(api, parsed_args.host, state, seconds)


class Explain(HostCommand):
    """Show the errors, risk and thresholds behind a host's state."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        return output.fields(self.request(parsed_args, command="explain"))

    def remote(self, parsed_args: argparse.Namespace) -> Mapping[str, Any]:
        from nova_uniserver.status import controls

        return controls.explain(self.connect(parsed_args), parsed_args.host)


class Reset(HostCommand):
    """Have a repaired host forget its errors, and make it Reliable."""

    def take_action(self, parsed_args: argparse.Namespace) -> output.Fields:
        return brief(self.request(parsed_args, command="reset"))

    def remote(self, parsed_args: argparse.Namespace) -> Mapping[str, Any]:
        from nova_uniserver.status import controls

        return controls.reset(self.connect(parsed_args), parsed_args.host)
