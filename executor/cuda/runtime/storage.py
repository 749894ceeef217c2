"""Arrays on the device: allocating them, moving them, and the replicas of a scope's state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....framework import State
from ....framework.errors import DeviceError, FeedError
from ....framework.runtime.scope import Replica, Scope
from ....framework.types.dtypes import Array, DType
from .driver import DeviceArray, Driver

DLPACK_CUDA = 2  # the device type of memory on an NVIDIA GPU


def allocate(driver: Driver, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < 2**62:  # Beyond that, the size itself would overflow.
            return driver.empty(shape, dtype)
    except MemoryError:
        pass
    raise DeviceError(
        f"this run needs {size / 2**20:,.1f} MiB more in one piece, but GPU {driver.device} has "
        f"{driver.free_bytes() / 2**20:,.1f} MiB free; use a smaller batch"
    )


def to_device(driver: Driver, array: Array) -> DeviceArray:
    copy = allocate(driver, array.shape, array.dtype)
    driver.upload(driver.address(copy), np.asarray(array, order="C"))
    return copy


def to_host(driver: Driver, array: DeviceArray) -> Array:
    copy, contiguous = np.empty(array.shape, array.dtype), driver.borrow(array)
    driver.download(copy, driver.address(contiguous))
    return copy


def replica_of(driver: Driver, scope: Scope, state: State) -> Replica:
    """The state on this device, up to date. It stays there until the host asks for it."""
    scope.declare(state)
    replica = scope.replicas.get(state.name)
    if replica is None or replica.device is not driver:
        array = allocate(driver, scope.storage(state).shape, state.dtype)
        address = driver.address(array)

        def read_into(target: Array) -> None:
            with driver.active():
                driver.download(target, address)

        replica = scope.replicas[state.name] = Replica(driver, array, address, read_into)
        scope.version += 1  # Plans on another GPU may know the address of the one before.
    if replica.behind:
        driver.upload(replica.address, scope.storage(state))
        replica.behind = False
    return replica


def borrowed_feeds(driver: Driver, feed: Mapping[Any, Any]) -> dict[Any, DeviceArray]:
    """The feeds that are on the device already."""
    found = {}
    for key, value in feed.items():
        if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
            continue
        kind, number = value.__dlpack_device__()
        if kind != DLPACK_CUDA:
            continue
        if number != driver.device:
            raise FeedError(f"the feed for {key} is on GPU {number}, not on GPU {driver.device}")
        try:
            found[key] = driver.borrow(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise FeedError(f"the feed for {key} cannot be shared by DLPack: {error}") from error
    return found


def stand_ins(driver: Driver, feed: Mapping[Any, Any]) -> dict[Any, Any]:
    """The feed, with an array of the same shape and dtype for each that is on the device."""
    with driver.active():
        lent = borrowed_feeds(driver, feed)
    return {**feed, **{key: stand_in(x) for key, x in lent.items()}}


def stand_in(x: DeviceArray) -> Array:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def on_host(driver: Driver, feed: Mapping[Any, Any]) -> dict[Any, Any]:
    return {**feed, **{k: to_host(driver, x) for k, x in borrowed_feeds(driver, feed).items()}}
