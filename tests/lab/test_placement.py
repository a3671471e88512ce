"""Claims and holds race for the last room, on placement with its default settings."""

import threading
import uuid
from concurrent import futures

import pytest
from keystoneauth1 import adapter
from nova import context
from nova.scheduler.client.report import SchedulerReportClient

from nova_uniserver.cloud.marks import holds
from nova_uniserver.cloud.placement import MICROVERSION, PlacementApi
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Conflict
from nova_uniserver.scheduler.claims import CheckingClient
from tools.labcloud import lab
from tools.labcloud.client import Client

ROUNDS, RIVALS = 10, 4
SIZE = {"VCPU": 1}


def hold(api, provider):
    try:
        holds.take_for_members(api, {str(uuid.uuid4()): SIZE}, provider)
    except Conflict:
        return False
    return True


def claim(api, provider):
    url, session = api.access.placement_endpoint, api.access.session
    route = adapter.Adapter(
        session, "placement", endpoint_override=url, raise_exc=False
    )
    claims = CheckingClient(SchedulerReportClient(route)).claim_resources
    request = {"allocations": {provider: {"resources": SIZE}}}
    admin = context.get_admin_context()
    return claims(admin, str(uuid.uuid4()), request, "race", "race", MICROVERSION)


@pytest.mark.parametrize("take", [claim, hold])
def test_no_more_than_one_rival_gets_the_last_room(take):
    plan = lab.current()
    url = plan.url("placement", inside=False)
    api = PlacementApi(Access(Client(plan).session, placement_endpoint=url))
    made = api.call("POST", "/resource_providers", {"name": str(uuid.uuid4())})
    provider, path = made["uuid"], f"/resource_providers/{made['uuid']}"
    last = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 1}}}
    api.call("PUT", f"{path}/inventories", last)
    start = threading.Barrier(RIVALS)

    def rival(_):
        start.wait()
        return take(api, provider)

    outcomes = set()
    with futures.ThreadPoolExecutor(RIVALS) as pool:
        for _ in range(ROUNDS):
            winners = sum(pool.map(rival, range(RIVALS)))
            consumers = api.consumers(provider)
            outcomes.add((winners, len(consumers)))
            for consumer in consumers:
                api.call("DELETE", f"/allocations/{consumer}")
    api.call("DELETE", path)
    # All rivals may give way. The scheduler then tries again.
    assert outcomes - {(0, 0)} == {(1, 1)}
