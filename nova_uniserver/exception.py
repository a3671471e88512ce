"""Errors that are shown to people."""


class BadInput(Exception):
    """An option, argument or file cannot be used.

    The message is one line that names the place and the cause. Launchers print
    it without a traceback.
    """
