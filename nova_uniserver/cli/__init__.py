"""The commands of nova-uniserver, one module each."""
