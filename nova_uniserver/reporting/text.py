"""Puts names that others have chosen into text for a terminal or a log."""


def printable(text: str) -> str:
    """Return the text with its control characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
