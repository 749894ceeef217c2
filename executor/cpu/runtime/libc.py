"""What translated functions call of the C library."""

from __future__ import annotations

from ..codegen.tables.translation import CInt, external


@external
def pthread_create(
    handle: list[int], attributes: None, start: object, argument: object
) -> CInt: ...


@external
def pthread_join(handle: int, result: None) -> CInt: ...


@external
def pthread_mutex_init(mutex: list[int], attributes: None) -> CInt: ...


@external
def pthread_mutex_lock(mutex: list[int]) -> CInt: ...


@external
def pthread_mutex_unlock(mutex: list[int]) -> CInt: ...


@external
def pthread_cond_init(condition: list[int], attributes: None) -> CInt: ...


@external
def pthread_cond_broadcast(condition: list[int]) -> CInt: ...
