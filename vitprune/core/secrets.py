"""Keeping a database's password out of files and messages."""

import re


def without_password(text: str) -> str:
    """For a URL, or a message that quotes one. In doubt it hides too much."""
    text = re.sub(r"(://[^:/\s]*:).*@", r"\1***@", text)
    return re.sub(r"(?i)(password=)[^&\s]*", r"\1***", text)
