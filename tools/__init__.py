"""Tools for a checkout. They are not part of the wheel."""
