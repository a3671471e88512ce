"""What runs inside nova-uniserver-scheduler."""
