"""Errors in the user's input, which end a command without a traceback."""

import sys
from typing import NoReturn


def exit_with_error(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
