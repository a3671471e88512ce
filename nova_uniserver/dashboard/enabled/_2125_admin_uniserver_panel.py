"""Adds nova-uniserver's panel to Admin > Compute, below Hypervisors."""

PANEL = "uniserver"
PANEL_DASHBOARD = "admin"
PANEL_GROUP = "compute"
ADD_PANEL = "nova_uniserver.dashboard.panel.HostHealth"
