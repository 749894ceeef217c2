"""A handle's blocks of memory. All are freed when it is closed."""

from __future__ import annotations

from ....framework.runtime.allocation import ALIGNMENT
from .messages import fail, say, say_number
from .system import HUGE_PAGES, free, madvise, posix_memalign
from .tables import Model, Status

HUGE_PAGE = 2 << 20  # With these, a large block takes far fewer faults to fill.


def reserve(model: Model, block: int, size: int) -> int:
    """Make a block at least so large. If it grows, it loses its content."""
    if model.blocks[block] and size <= model.capacities[block]:
        return Status.OK
    release(model, block)
    alignment = HUGE_PAGE if size >= 2 * HUGE_PAGE else ALIGNMENT
    if posix_memalign(model.blocks[block:], alignment, max(size, 1)):
        model.blocks[block] = 0
        fail(model, Status.NO_MEMORY, b"there is no memory for ", b"", b"")
        say_number(model, size)
        say(model, b" more bytes")
        return Status.NO_MEMORY
    if alignment == HUGE_PAGE:
        madvise(model.blocks[block], size, HUGE_PAGES)
    model.capacities[block] = size
    return Status.OK


def release(model: Model, block: int) -> None:
    free(model.blocks[block])
    model.blocks[block] = 0
