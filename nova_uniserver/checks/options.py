"""Would each of this node's services start with these options?"""

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import COMPUTE, RECOVERY, Node, verdict
from nova_uniserver.conf import nova
from nova_uniserver.recovery.detection.databases import Databases
from nova_uniserver.recovery.leadership import Leadership
from nova_uniserver.reporting import outlets
from nova_uniserver.sources.injector import InjectorSource
from nova_uniserver.status import settings_in_force


def check(node: Node) -> Result:
    options = node.options
    conf.check(options)
    outlets.check(options)
    conf.priority.settings(options)
    if COMPUTE in node.roles:
        conf.health.settings(options)
        conf.drain.settings(options)
        if injector := conf.injector.settings(options):
            InjectorSource(injector, lambda: conf.margins.settings(options).mode)
    if RECOVERY in node.roles:
        conf.recovery.settings(options)
        conf.evacuation.settings(options)
        if urls := list(filter(None, options.uniserver_fencing.heartbeat_database)):
            Databases(urls, node.compute).compare()
        Leadership(options.uniserver_recovery.coordination_url)
    dry = ", in a dry run" if options.uniserver.dry_run else ""
    return verdict((), f"Valid for {' and '.join(node.roles)}{dry}")


def in_force(node: Node) -> cfg.ConfigOpts:
    """Return the node's options, with the services' values for those that it lacks.

    What its files do set stays, so that a change can be checked before a restart.
    """
    options = nova.register(conf.load(node.options.config_file, strict=False))
    settings_in_force.adopt(options, node.marks, keep_own=True)
    return options
