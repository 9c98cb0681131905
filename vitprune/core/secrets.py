"""Keeping a database's password out of files and messages."""

import re


def without_password(text: str) -> str:
    """Hides the password in a database's address, even in a mistyped one. In doubt it hides too much."""
    text = re.sub(r"(://[^:/\s]*:).*@", r"\1***@", text)
    # Neither `hf-hub:OWNER/NAME@REVISION` nor a path with a colon and an @ holds a password.
    text = re.sub(r"(?<![\w/.+-])(?!hf.hub:)((?:postgres\S*?/)?[\w.+-]+):(?![/\\])\S+@", r"\1:***@", text)
    return re.sub(r"""(?i)(password\s*=\s*)('[^']*'|"[^"]*"|[^&\s]*)""", r"\1***", text)
