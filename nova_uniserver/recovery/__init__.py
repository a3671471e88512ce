"""What runs inside nova-uniserver-recovery. It knows Nova only by its APIs."""
