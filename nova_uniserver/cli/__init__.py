"""The commands of nova-uniserver."""
