"""Every promise about room rests on placement, set up as the install guide says."""

import uuid
from concurrent import futures

from keystoneauth1.exceptions import Conflict

from tools.labcloud import lab
from tools.labcloud.client import Client

ROUNDS, RIVALS = 10, 4


def test_of_claims_that_race_for_the_last_room_one_wins():
    admin = Client(lab.current())

    def call(*args):
        return admin.call("placement", *args)

    provider = call("POST", "/resource_providers", {"name": str(uuid.uuid4())})["uuid"]
    path = f"/resource_providers/{provider}"
    last = {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 1}}}
    call("PUT", f"{path}/inventories", last)
    body = {
        "allocations": {provider: {"resources": {"VCPU": 1}}},
        "project_id": "race",
        "user_id": "race",
        "consumer_generation": None,
    }

    def claim(consumer):
        try:
            call("PUT", f"/allocations/{consumer}", body)
        except Conflict:
            return None
        return consumer

    wins = []
    with futures.ThreadPoolExecutor(RIVALS) as pool:
        for _ in range(ROUNDS):
            rivals = [uuid.uuid4() for _ in range(RIVALS)]
            winners = list(filter(None, pool.map(claim, rivals)))
            wins.append(len(winners))
            for consumer in winners:
                call("DELETE", f"/allocations/{consumer}")
    call("DELETE", path)
    assert wins == [1] * ROUNDS
