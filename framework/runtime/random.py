"""The keys of counter-based random draws. Saved programs depend on these exact bits."""

from __future__ import annotations

_MASK = (1 << 64) - 1

# SplitMix64's increment, and the shifts and multipliers of its finalizer.
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def mix(key: int, *values: int) -> int:
    """A 64-bit key made of `key` and each of `values` in turn."""
    for value in values:
        key = (key + (value + 1) * INCREMENT) & _MASK
        for shift, multiplier in ROUNDS:
            key = ((key ^ (key >> shift)) * multiplier) & _MASK
    return key


def run_key(seed: int, counter: int) -> int:
    return mix(0, seed, counter)


def initializer_key(seed: int, name: str) -> int:
    import hashlib  # It is slow to import.

    digest = hashlib.sha256(name.encode()).digest()
    return mix(1, seed, int.from_bytes(digest[:8], "little"))


def signed(value: int, bits: int = 64) -> int:
    """The two's-complement reading of the low `bits` of `value`."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half
