"""The BMC's event log, through IPMI or Redfish."""
