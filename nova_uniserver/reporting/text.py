"""Keeps names that others have chosen from acting on a terminal or a log."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
