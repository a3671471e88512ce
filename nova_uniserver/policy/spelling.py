"""Recognises our names where people have mistyped them."""

import difflib
import re

NAME = "uniserver"
# One or two slips in nine letters, while "server" and "universe" stay apart.
_ALIKE = 0.83


def letters(text: str) -> str:
    """Return the text in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", text.lower())


def resembles(text: str, name: str) -> bool:
    """Return whether the text is this name, but for punctuation and a slip or two."""
    return difflib.SequenceMatcher(None, letters(text), name).ratio() >= _ALIKE


def mentions_uniserver(text: str) -> bool:
    """Return whether the text contains our name, perhaps misspelt."""
    words = re.split(r"[\W_]", text)
    return NAME in letters(text) or any(resembles(w, NAME) for w in (text, *words))
