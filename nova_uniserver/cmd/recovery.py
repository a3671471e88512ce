"""Launches nova-uniserver-recovery."""

import signal
import socket
import sys

from oslo_config import cfg
from oslo_log import log

from nova_uniserver import conf
from nova_uniserver.exception import BadInput
from nova_uniserver.recovery import health_socket
from nova_uniserver.recovery.service import RecoveryService
from nova_uniserver.reporting import events, outlets

_STOP = {signal.SIGTERM, signal.SIGINT}


def main() -> None:
    log.register_options(cfg.CONF)
    try:
        cfg.CONF(sys.argv[1:], project="nova")
        service = RecoveryService(conf.checked(cfg.CONF))
        outlets.check(cfg.CONF)
        log.setup(cfg.CONF, "nova-uniserver")
    except (cfg.Error, UnicodeError) as error:
        sys.exit(f"Cannot start: {conf.files.explain(error)}")
    except (BadInput, OSError) as error:
        sys.exit(f"Cannot start: {' '.join(str(error).split())}")
    # Before any thread starts, so that all inherit it.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP)
    with outlets.connect(cfg.CONF, "recovery", socket.gethostname(), service.gauges):
        service.start()
        try:
            health_socket.serve(service.watchdog.hanging)
        except OSError as error:
            events.LOG.warning("The health check will fail: %s", error)
        events.LOG.info("The recovery service has started.")
        signal.sigwait(_STOP)
        service.stop()
