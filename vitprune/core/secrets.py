"""Keeping a database's password out of files and messages."""

import re


def without_password(text: str) -> str:
    """Hides the password in a database's address, even in a mistyped one. In doubt it hides too much."""
    text = re.sub(r"(://[^:/\s]*:).*@", r"\1***@", text)
    # In `hf-hub:OWNER/NAME@REVISION` the part before the @ is no password.
    text = re.sub(r"(?<!hf.hub):(?![/\\])\S+@", ":***@", text)
    return re.sub(r"""(?i)(password\s*=\s*)('[^']*'|"[^"]*"|[^&\s]*)""", r"\1***", text)
