"""Gives a notice and reports it, and looks up the server of a notification."""

from http import HTTPStatus

from nova_uniserver.cloud import notices as metadata
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.exception import Refused
from nova_uniserver.policy.notices import Notice
from nova_uniserver.policy.priority import PrioritySettings
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor


def give(api: ComputeApi, executor: Executor, server: Server, notice: Notice) -> bool:
    """Write a notice, and return whether it is there.

    Nova's refusal stops nothing. A fault in Nova is raised, since it may pass.
    """
    label = events.server_label(server.name, server.id)
    try:
        if not executor.write(lambda: metadata.write(api, server.id, notice)):
            return False
    except Refused as error:
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        refused, text = True, f"goes on without a notice to {label}: {error}"
    else:
        refused, text = False, f"has given notice to {label}: {notice.text}"
    executor.report(
        Kind.NOTICE,
        text,
        server.id,
        server.host,
        reason="notice_refused" if refused else "notice_given",
        **notice.facts,
    )
    return not refused


def describer(api: ComputeApi, priorities: PrioritySettings) -> events.Describer:
    """Return the function that looks up a notification's server in the compute API."""

    def describe(server: str) -> events.ServerFacts | None:
        if not (found := metadata.server_even_if_deleted(api, server)):
            return None
        priority = found.rank(priorities).priority
        return events.ServerFacts(found.project, priority, found.host)

    return describe
