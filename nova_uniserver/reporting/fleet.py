"""Reports when trouble starts and stops looking fleet-wide."""

from nova_uniserver.policy.scheduling.placement import Census
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.outage import Outage


class FleetReporter(Outage):
    def __init__(self, who: str) -> None:
        super().__init__(who, "count the hosts in each state", reason="host_count")
        self._in_trouble = False

    def counted(self, census: Census, in_trouble: bool) -> None:
        """Record a successful count, and report it if its verdict has changed."""
        self.worked()
        why = f"{census.not_reliable} of {census.hosts} hosts are not Reliable"
        if in_trouble and not self._in_trouble:
            events.emit(
                Kind.FLEET_TROUBLE,
                f"Boots may use Unreliable hosts and drains give up no server, "
                f"because {why}",
                reason="unreliable_share",
            )
        elif self._in_trouble and not in_trouble:
            sentence = f"The usual rules hold again, as only {why}"
            events.emit(Kind.RECOVERED, sentence, reason="unreliable_share")
        self._in_trouble = in_trouble
