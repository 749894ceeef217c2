"""The paths that the emulator cannot execute and no GPU has passed, which are used on request."""

from __future__ import annotations

import os

from ...framework.errors import ArgumentError

VARIABLE = "OPGRAPH_CUDA_UNTRIED"
PATHS = ("cudnn", "epilogues", "early")


def not_asked_for(path: str) -> str | None:
    """Why the path is not used, or None if it is."""
    asked = [name.strip() for name in os.environ.get(VARIABLE, "").split(",") if name.strip()]
    for name in sorted(set(asked).difference(PATHS)):
        raise ArgumentError(f"{VARIABLE} names {name!r}; it takes some of {','.join(PATHS)}")
    return None if path in asked else f"no GPU has passed it yet; {VARIABLE}={path} uses it"
