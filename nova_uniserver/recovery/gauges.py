"""Keeps the gauges of the fleet up to date, while this is the active service."""

from collections.abc import Callable, Iterable

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.reporting.gauges import Gauge, GaugeStore
from nova_uniserver.status.overview import FleetOverview

# A pause is at least this many times as long as the reading before it, so that the
# gauges do not compete with a large recovery for the API.
_PAUSES = 4
# Values are stale after this many pauses, and at the earliest after these seconds.
_LIFETIME, _LEAST_LIFETIME = 3, 30.0


class GaugeLoops:
    def __init__(
        self,
        compute: ComputeApi,
        options: cfg.ConfigOpts,
        store: GaugeStore,
        is_active: Callable[[], bool],
    ) -> None:
        self._compute, self._store, self._is_active = compute, store, is_active
        self._values = conf.shared.values(
            options, conf.shared.SCHEDULER | conf.shared.RECOVERY
        )
        self._dry_run: bool = options.uniserver.dry_run
        self._standby_interval: float = options.uniserver_fencing.watch_interval

    def job(
        self,
        group: str,
        read: Callable[[FleetOverview], Iterable[Gauge]],
        interval: float,
    ) -> Callable[[], float]:
        """Return a loop's round, which renews one group of gauges when that is due."""
        due = 0.0

        def run() -> float:
            nonlocal due
            if not self._is_active():
                self._store.withdraw(group)
                due = 0.0
            elif (began := clock.monotonic()) >= due:
                self._store.expect(group)
                gauges = list(read(self._overview()))
                pause = max(interval, _PAUSES * (clock.monotonic() - began))
                lifetime = max(_LIFETIME * pause, _LEAST_LIFETIME)
                self._store.publish(group, gauges, lifetime)
                due = clock.monotonic() + pause
            return min(interval, self._standby_interval)

        return run

    def _overview(self) -> FleetOverview:
        """Read the fleet with a copy of the options, which takes the schedulers'."""
        options = conf.load(strict=False)
        conf.shared.adopt(options, self._values, keep_own=False)
        options.set_override("dry_run", self._dry_run, "uniserver")
        return FleetOverview(self._compute, options=options)
