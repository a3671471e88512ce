"""Works out what the compute service would conclude if it started on this host now."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from oslo_config import cfg

from nova_uniserver import clock, conf
from nova_uniserver.checks import error_history, firmware
from nova_uniserver.compute.health import monitor, startup, state_file
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, Condition, ErrorCount, Severity
from nova_uniserver.policy.health import conditions
from nova_uniserver.policy.health import judgement as policy
from nova_uniserver.policy.health.model import Health, HealthSettings
from nova_uniserver.policy.lifecycle import Cause, State
from nova_uniserver.sources import reader
from nova_uniserver.sources.base import Source, add_up
from nova_uniserver.sources.injector import InjectorSource

_BASELINE = (
    "The service judges only the errors that come after its first start, so older "
    "ones make no host Unreliable and no part suspect"
)


@dataclasses.dataclass(frozen=True)
class Assessment:
    state: State
    blind: Sequence[Component]
    conditions: Sequence[Condition]
    #: Sentences, the most urgent first.
    advice: Sequence[str]


def assess(
    options: cfg.ConfigOpts, settings: SourceSettings, state: Path | None
) -> Assessment:
    """Take the service's first steps, with the state file if there is one."""
    rules, linux = conf.health.settings(options), reader.linux_sources(settings)
    injector = _injector(options)
    past, notes = _recall(state)
    now, boot_id = clock.now(), startup.boot_id() if past.record else ""
    result = reader.Reader(
        reader.host_sources(linux, injector),
        past.record.cursors if past.record else {},
        rebooted=past.file_predates(boot_id),
        timeout=settings.timeout,
    ).read(now, wait_for_all=True)
    record = startup.first_record(past, boot_id, now, rules)
    health = monitor.judge(record.health, result, record.watched_until or now, rules)
    holding = conditions.as_judged(health, result.conditions)
    # The totals of a source that has not answered in time would be waited for again.
    answered = [each for each in linux if each.name in result.cursors]
    blind = [each for each in Component if each in result.unwatched]
    gaps = [result.unwatched[each] for each in blind]
    faults = [each for each in result.faults if not any(each in gap for gap in gaps)]
    # More about a part that must be replaced would only hide the rest.
    failing = {each.part for each in health.failing}
    totals, _ = reader.totals(answered)
    history = error_history.read(answered, now)
    sums = add_up(dataclasses.replace(each, place=None) for _, each in totals)
    counts = [e for e in error_history.undated(history, sums) if e.part not in failing]
    dated = (each for each in history.dated if each.error.part not in failing)
    about_errors = [
        *error_history.advice(dated, now, rules),
        *_about_counts(counts, rules),
    ]
    hidden = firmware.finding(settings, result.cursors)
    advice = [
        *_about_state(health),
        *map(_about_condition, health.failing),
        *(each.text for each in sorted(about_errors, key=lambda e: not e.urgent)),
        *([_BASELINE] if about_errors else []),
        *(_about_condition(c) for c in holding if c.part not in failing),
        *([f"{hidden}. {firmware.remedy(settings)}"] if hidden else []),
        *_about_gaps(result.unwatched),
        *(f"Fix this source, or errors can be missed: {each}" for each in faults),
        *(f"The dates of errors cannot be read: {each}" for each in history.faults),
        *(["Turn the injector off, unless this is a test"] if injector else []),
        *notes,
    ]
    sentences = [each if each.endswith((".", "?")) else f"{each}." for each in advice]
    return Assessment(health.state, blind, holding, sentences)


def _injector(options: cfg.ConfigOpts) -> list[Source]:
    settings = conf.injector.settings(options)
    mode = conf.margins.settings(options).mode
    return [InjectorSource(settings, lambda: mode)] if settings else []


def _recall(path: Path | None) -> tuple[startup.PreviousRun, list[str]]:
    """Return what the last service has left, and advice about that."""
    try:
        return startup.PreviousRun(state_file.load(path) if path else None), []
    except state_file.UnreadableStateFile as cause:
        if path and not os.access(path, os.R_OK):
            return startup.PreviousRun(), [
                f"Run this command as root, to include {cause}"
            ]
        return startup.PreviousRun(unreadable=True), [
            f"The state file is damaged: {cause}"
        ]


def _about_state(health: Health) -> Iterator[str]:
    if health.state is not State.RELIABLE and health.cause is not Cause.CONDITION:
        yield (
            f"The host is {health.state.title()}, because {health.reason}. "
            "After its repair, run nova-uniserver reset"
        )


def _about_condition(condition: Condition) -> str:
    part = f"{condition.component} {condition.part}"
    if condition.failing:
        return (
            f"Replace {part}: {condition.detail}. Until then the host is not Reliable"
        )
    return f"Check {part}: {condition.detail}. The service would only raise an alert"


def _about_gaps(unwatched: Mapping[Component, str]) -> Iterator[str]:
    memory = unwatched.get(Component.MEMORY, "").partition(": ")[2]
    for component, sentence in unwatched.items():
        if component is Component.CPU and sentence.partition(": ")[2] == memory:
            yield "Nobody watches for cpu errors either: run rasdaemon with --record"
        else:
            yield sentence


def _about_counts(
    totals: Sequence[ErrorCount], rules: HealthSettings
) -> Iterator[error_history.Advice]:
    """Advise on each undated count. It is serious if as many new errors would be."""
    sound = policy.start(None, 0, rules)
    rows = [
        (policy.observe(sound, [each], 0, rules).state is not State.RELIABLE, each)
        for each in totals
        if each.count >= rules.tolerances.get(each.component, 1)
        or (each.count and each.severity is Severity.UNCORRECTED)
    ]
    for serious, each in rows:
        part = f"{each.component} {each.part or '(part unknown)'}"
        yield error_history.Advice(
            serious,
            f"{'Test or replace' if serious else 'Watch'} {part}: it has counted "
            f"{each.count} {each.severity} error{'s' * (each.count > 1)}",
        )
