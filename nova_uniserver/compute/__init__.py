"""What runs inside nova-uniserver-compute."""
