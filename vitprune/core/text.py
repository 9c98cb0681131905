"""Users' names, in a form that is safe to show."""

import re

# Control characters, which a terminal would obey; those that change the direction of a line; and the
# surrogates that stand for a file name's bytes that are no UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text on one line, with Python's escapes for such characters."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1].replace("\\udc", "\\x"), text)


def storable(name: str) -> str:
    """The name with its bytes that are no UTF-8 spelled out, since no JSON file takes them."""
    return name if name.isascii() else re.sub(r"[\ud800-\udfff]", lambda match: printable(match[0]), name)
