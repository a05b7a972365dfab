"""Keep the user's directory names out of files that are shared."""

from pathlib import PureWindowsPath
from typing import Any

_PATH_SETTINGS = ("start_from", "background_blur", "assistant", "path")


def redact_path(path: str) -> str:
    r"""Reduce an absolute path of any platform to its last component.

    >>> list(map(redact_path, ["/home/ana/base", r"C:\Users\ana\base", "lab/base"]))
    ['base', 'base', 'lab/base']
    """
    parsed = PureWindowsPath(path)  # It accepts both separators.
    return parsed.name if parsed.root else path


def redact_paths(settings: Any) -> Any:
    """Return a recipe's settings with ``redact_path`` applied to those that hold a path."""
    if isinstance(settings, list):
        return [redact_paths(value) for value in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: redact_path(value)
        if key in _PATH_SETTINGS and isinstance(value, str)
        else redact_paths(value)
        for key, value in settings.items()
    }
