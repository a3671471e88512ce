"""What runs inside nova-uniserver-recovery. It knows Nova only by its APIs."""

#: The subject of the sentences that this service reports.
WHO = "The recovery service"
