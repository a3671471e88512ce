"""Tells tempest of our tests and their options."""

from pathlib import Path

from oslo_config import cfg
from tempest.test_discover import plugins

_COMMAND = (
    " It is split into words as a shell would, but no shell runs it. {host} stands "
    "for the name of the host's compute service."
)
_OPTS: dict[str, list[cfg.Opt]] = {
    "service_available": [
        cfg.BoolOpt(
            "uniserver", default=False, help="Whether the cloud runs nova-uniserver."
        )
    ],
    "uniserver": [
        cfg.StrOpt(
            "inject_command",
            help="Gives a host enough errors to make it Unreliable, which drains ALL "
            "of its high-priority servers. Unset, such tests are skipped. They need "
            "the recovery service." + _COMMAND,
        ),
        cfg.StrOpt("repair_command", help="Makes that host Reliable again." + _COMMAND),
        cfg.StrOpt(
            "kill_command",
            help="Crashes a host that the recovery service can fence. Unset, that "
            "test is skipped." + _COMMAND,
        ),
        cfg.StrOpt("boot_command", help="Powers that host on again." + _COMMAND),
        cfg.BoolOpt(
            "preemption",
            default=True,
            help="Whether drains evict by shelving.",
        ),
        cfg.BoolOpt(
            "image_counts",
            default=False,
            help="Whether [compute] image_ref is the lab's counter, whose console "
            "shows if a guest has kept its memory and its disk.",
        ),
    ],
}


class UniServerPlugin(plugins.TempestPlugin):
    def load_tests(self) -> tuple[str, str]:
        here = Path(__file__).resolve().parent
        return str(here / "tests"), str(here.parents[1])

    def register_opts(self, conf: cfg.ConfigOpts) -> None:
        for group, opts in self.get_opt_lists():
            conf.register_opts(opts, group=group)

    def get_opt_lists(self) -> list[tuple[str, list[cfg.Opt]]]:
        return list(_OPTS.items())
