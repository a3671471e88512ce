"""Checks an order to extend the margins against the servers that are on the host now.

The recovery service has decided by a list that may be out of date or incomplete.
"""

from nova import objects

from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.migration import allocations
from nova_uniserver.exception import BadInput


class Occupants(Collaborator):
    def require_low_priority(self, *, renewal: bool) -> None:
        """Raise BadInput if a high-priority or exempt server is here, or may arrive."""
        consumers = set() if renewal else set(allocations.consumers(self._manager))
        here = objects.InstanceList.get_by_host(self._context, self._host, ["flavor"])
        for instance in here:
            rank = self._settings.rank(instance)
            if rank.high or rank.exempt:
                raise BadInput(f"server {instance.uuid} has high priority or is exempt")
        if moving := consumers - {each.uuid for each in here}:
            raise BadInput(
                f"a server may be on its way: {min(moving)} holds room on it"
            )
