"""Turns values into what a page shows. All markup is made with format_html."""

import contextlib
import datetime
import math
from typing import Any

from django import urls
from django.utils import html, timezone

from nova_uniserver.dashboard.hosts import Status
from nova_uniserver.policy.incidents import Outcome

# By status or outcome, its colour in Horizon's theme.
_COLOURS: dict[str, str] = {
    **dict.fromkeys(("stranded", "down", "failing", "open"), "danger"),
    **dict.fromkeys(("waiting", "evicted", "warning", "suspect"), "warning"),
    **dict.fromkeys((Outcome.LIVE_MIGRATED, Outcome.COLD_MIGRATED), "success"),
    **dict.fromkeys((Outcome.EVACUATED, Outcome.RESTORED), "success"),
    **dict.fromkeys((Outcome.RESTARTED, Outcome.RESUMED), "success"),
    **dict.fromkeys(("moving", "watch"), "info"),
}


def url(page: str, *arguments: str) -> str:
    return str(urls.reverse(f"horizon:admin:uniserver:{page}", args=arguments))


def host_link(name: str | None) -> Any:
    return link(url("host", name), name) if name else None


def server_link(server: str, name: str) -> Any:
    """Return a link to the server's page, unless the operator has removed its panel."""
    with contextlib.suppress(urls.NoReverseMatch):
        page = urls.reverse("horizon:admin:instances:detail", args=[server])
        return link(page, name or server)
    return name or server


def link(address: str, text: str) -> Any:
    return html.format_html('<a href="{}">{}</a>', address, text)


def status_label(status: Status) -> Any:
    return _label(status.colour, status.name)


def label(word: str | None) -> Any:
    return _label(_COLOURS.get(word, "default"), words(word)) if word else None


def lines(texts: Any) -> Any:
    return html.format_html_join("", "<div>{}</div>", ((each,) for each in texts))


def words(code: str) -> str:
    return code.replace("_", " ").capitalize()


def sentence(text: str | None) -> str | None:
    return text[:1].upper() + text[1:] if text else None


def moment(seconds: float | None) -> str | None:
    """Return a time in the user's time zone."""
    if not seconds:
        return None
    try:
        when = datetime.datetime.fromtimestamp(seconds, timezone.get_current_timezone())
    except (OverflowError, ValueError, OSError):
        # A pause whose mark cannot be read lasts for good.
        return "further notice"
    return when.strftime("%Y-%m-%d %H:%M:%S %Z")


def order(preposition: str, seconds: float, author: str, reason: str) -> str:
    """Return when, by whom and why a pause or a maintenance was ordered."""
    text = f"{preposition} {moment(seconds) or 'an unknown time'}"
    return text + (author and f", by {author}") + (reason and f": {reason}")


def duration(seconds: float | None, precision: str | None = None) -> str | None:
    if not seconds:
        return None
    minutes, rest = divmod(math.ceil(seconds), 60)
    units = zip((*divmod(minutes, 60), rest), ("h", "min", "s"), strict=True)
    return " ".join([precision or "", *(f"{n} {u}" for n, u in units if n)]).strip()


def _label(colour: str, text: str) -> Any:
    return html.format_html('<span class="label label-{}">{}</span>', colour, text)
