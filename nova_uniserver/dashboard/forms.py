"""The forms of the actions. Each gives the same order as the command of its name."""

import contextlib
import time
from typing import Any

from horizon import forms, messages

from nova_uniserver import clock
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.dashboard import connection
from nova_uniserver.status import controls, hosts, maintenance

# Seconds for which a reset waits until the host has published its new state.
_PUBLICATION_TIME = 10
_HOUR = 3600
_DURATIONS = {
    _HOUR // 4: "15 minutes",
    _HOUR: "1 hour",
    4 * _HOUR: "4 hours",
    12 * _HOUR: "12 hours",
    24 * _HOUR: "1 day",
    7 * 24 * _HOUR: "7 days",
}


class ActionForm(forms.SelfHandlingForm):
    #: The words on the button, and the paragraphs beside the fields.
    verb: str
    description: tuple[str, ...]
    #: Whether the user has to type the host's name.
    dangerous = False

    def __init__(self, request: Any, host: str | None, **more: Any) -> None:
        super().__init__(request, **more)
        #: Empty for the whole fleet.
        self.hosts = [host] if host else []
        self.subject = host or "the fleet"
        if self.dangerous:
            self.fields["confirmation"] = forms.CharField(
                label="Type the host's name to confirm",
                widget=forms.TextInput({"autocomplete": "off"}),
            )

    def clean_confirmation(self) -> str:
        if self.cleaned_data["confirmation"] != self.subject:
            raise forms.ValidationError(f"This is not {self.subject}.", "other_host")
        return self.subject

    def handle(self, request: Any, data: dict[str, Any]) -> bool:
        try:
            done = self.order(connection.connect(request), data)
        except connection.ERRORS as error:
            self.add_error(None, connection.explanation(error))
            return False
        messages.success(request, done)
        return True

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        """Give the order, and return a sentence that says what follows."""
        raise NotImplementedError


class StartMaintenance(ActionForm):
    verb, dangerous = "Start Maintenance", True
    description = (
        "All servers leave the host, the highest priority first. The host gets no new "
        "servers, and is not fenced once it is empty.",
        "The host's Servers tab shows which servers are left, and why.",
    )

    reason = forms.CharField(label="Reason", required=False)
    evict = forms.BooleanField(
        label="Evict low-priority servers to make room", required=False
    )

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        reason, evict, user = data["reason"], data["evict"], self.request.user.username
        maintenance.start(api, self.hosts, reason, evict=evict, author=user)
        return f"The maintenance of {self.subject} has started."


class EndMaintenance(ActionForm):
    verb = "End Maintenance"
    description = ("The host takes servers again, and is fenced again if it dies.",)

    bring_back = forms.BooleanField(label="Bring its servers back", required=False)

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        maintenance.end(api, self.hosts, bring_back=data["bring_back"])
        return f"The maintenance of {self.subject} has ended."


class Pause(ActionForm):
    verb = "Pause"
    description = (
        "Fencing, evacuations, drains and evictions stop for this time.",
        "If a paused host dies, its servers stay down until the pause ends.",
    )

    duration = forms.ThemableChoiceField(
        label="Duration", choices=list(_DURATIONS.items()), initial=_HOUR
    )
    reason = forms.CharField(label="Reason", required=False)

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        seconds, user = int(data["duration"]), self.request.user.username
        controls.pause(api, self.hosts, seconds, data["reason"], user)
        return f"Paused {self.subject} for {_DURATIONS[seconds]}."


class Resume(ActionForm):
    verb = "Resume"
    description = (
        "The pause ends now, so a host that is silent may be fenced at once.",
        "The fleet's pause and the pauses of single hosts are ended separately.",
    )

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        controls.resume(api, self.hosts)
        return f"Ended the pause of {self.subject}."


class Reset(ActionForm):
    verb, dangerous = "Reset Errors", True
    description = (
        "The host forgets its errors, and can take high-priority servers again.",
        "Do this only after the failing part has been replaced.",
    )

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        state = controls.reset(api, self.subject)["state"]
        # The reset is done, whatever becomes of these calls.
        with contextlib.suppress(*connection.ERRORS):
            self._await_publication(api, state)
        connection.clear_cache(self.request)
        return f"Reset the errors of {self.subject}, which is now {state.title()}."

    def _await_publication(self, api: ComputeApi, state: str) -> None:
        """Wait until the host's page would show this state."""
        end, marks = clock.monotonic() + _PUBLICATION_TIME, MarkStore(api).read()
        while clock.monotonic() < end:
            host = hosts.hosts(api, marks).get(self.subject)
            if not host or host.status.state == state:
                return
            time.sleep(0.5)


class Recover(ActionForm):
    verb, dangerous = "Recover", True
    description = (
        "The recovery service cuts the host's power and evacuates its servers, past "
        "the limits that hold it back by itself.",
        "Skip the fence only if you have seen that the host is off. If it still runs, "
        "its servers run twice and ruin their disks.",
    )

    confirm_off = forms.BooleanField(
        label="The host is off: do not fence it", required=False
    )

    def order(self, api: ComputeApi, data: dict[str, Any]) -> str:
        controls.recover(api, self.hosts, data["confirm_off"])
        work = "evacuate" if data["confirm_off"] else "fence and evacuate"
        return f"The recovery service has the order to {work} {self.subject}."
