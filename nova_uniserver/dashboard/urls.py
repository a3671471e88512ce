"""The panel's addresses. Horizon checks the user's access before each."""

from django.urls import path

from nova_uniserver.dashboard import forms, views

_HOST_ACTIONS = {
    "start_maintenance": forms.StartMaintenance,
    "end_maintenance": forms.EndMaintenance,
    "pause": forms.Pause,
    "resume": forms.Resume,
    "reset": forms.Reset,
    "recover": forms.Recover,
}
_FLEET_ACTIONS = {"pause_fleet": forms.Pause, "resume_fleet": forms.Resume}

urlpatterns = [
    path("", views.Overview.as_view(), name="index"),
    path("hosts/", views.Hosts.as_view(), name="hosts"),
    path("hosts/<path:host>/", views.Host.as_view(), name="host"),
    path("servers/", views.Servers.as_view(), name="servers"),
    path("parts/", views.Parts.as_view(), name="parts"),
    path("incidents/", views.Incidents.as_view(), name="incidents"),
    path("incidents/<path:incident>/", views.Incident.as_view(), name="incident"),
    *(
        path(f"{name}/<path:host>/", views.Action.as_view(form_class=form), name=name)
        for name, form in _HOST_ACTIONS.items()
    ),
    *(
        path(f"{name}/", views.Action.as_view(form_class=form), name=name)
        for name, form in _FLEET_ACTIONS.items()
    ),
]
