"""Tells a drain which of its servers are in an affinity group."""

import dataclasses
import time
from collections.abc import Collection, Mapping

from nova import objects
from oslo_config import cfg

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.compat import abilities
from nova_uniserver.compute.servers import Servers, Survey
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting.outage import Outage

# Seconds for which the groups are kept, unless a server arrives.
_CACHE_TIME = 60.0
# Seconds for which servers follow their group off a host that is Reliable again.
_FOLLOW_TIME = 3600.0


class AffinityGroups:
    def __init__(self, servers: Servers, api: ComputeApi, *, dry_run: bool) -> None:
        self._servers, self._api, self._dry_run = servers, api, dry_run
        self._outage = Outage(
            f"Host {servers.host}", "list the server groups", host=servers.host
        )
        self._members: Mapping[str, Collection[str]] = {}
        self._known: Collection[str] = ()
        self._expires = 0.0

    def mark(self, survey: Survey, state: State) -> Survey:
        """Return the survey with each server's group, and whether that has set out."""
        # Without claims the scheduler moves no group.
        if not (abilities.CLAIMS and survey.servers):
            return survey
        if state is State.RELIABLE:
            gone = self._departed(survey, time.time() - _FOLLOW_TIME)
            groups = self._groups(survey) if gone else {}
        else:
            groups = self._groups(survey)
            gone = self._departed(survey, 0) if groups else set()
        group_of = {each: key for key, members in groups.items() for each in members}
        begun = {group_of[each] for each in gone if each in group_of}
        servers = [
            dataclasses.replace(server, group=group, follows=group in begun)
            for server in survey.servers
            for group in [group_of.get(server.id)]
        ]
        return dataclasses.replace(survey, servers=servers)

    def _departed(self, survey: Survey, since: float) -> set[str]:
        if self._dry_run:
            return set()
        return self._servers.drained(since) - survey.projects.keys()

    def _groups(self, survey: Survey) -> Mapping[str, Collection[str]]:
        here = survey.projects.keys()
        if time.monotonic() >= self._expires or not here <= set(self._known):
            try:
                found = self._read(set(survey.projects.values()))
            except (Refused, Unreachable) as error:
                # A credential may lack the rule. Servers of high priority still leave.
                self._outage.failed(error)
                return self._members
            self._outage.worked()
            self._members = {key: ids for key, ids in found.items() if here & set(ids)}
            self._known, self._expires = set(here), time.monotonic() + _CACHE_TIME
        return self._members

    def _read(self, projects: Collection[str]) -> dict[str, Collection[str]]:
        """Return the members by group.

        The conductor is asked where it reaches the API's database, since that needs
        no access rule.
        """
        if not cfg.CONF.workarounds.disable_group_policy_check_upcall:
            find = objects.InstanceGroupList.get_by_project_id
            return {
                group.uuid: group.members
                for project in projects
                for group in find(self._servers.context, project)
                if group.policy == "affinity"
            }
        # A dry run needs no credentials that work.
        views = () if self._dry_run else self._api.server_groups()
        return {v["id"]: v["members"] for v in views if v["policy"] == "affinity"}
