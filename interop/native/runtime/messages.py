"""Puts a handle's error message together."""

from __future__ import annotations

from .system import MESSAGE_BYTES, strlen, strncat
from .tables import Model

DIGITS, ZERO = 20, ord("0")  # The longest number has so many.


def say(model: Model, text: bytes | bytearray) -> None:
    strncat(model.error, text, MESSAGE_BYTES - 1 - strlen(model.error))


def say_number(model: Model, number: int) -> None:
    if number < 0:
        say(model, b"-")
    if (length := strlen(model.error)) + DIGITS < MESSAGE_BYTES:
        write_number(model.error[length:], number, 1)


def fail(model: Model, status: int, first: bytes, second: bytes, third: bytes) -> int:
    model.error[0] = 0
    say(model, first)
    say(model, second)
    say(model, third)
    return status


def write_number(text: bytearray, number: int, least_digits: int) -> None:
    """Without its sign. It counts below zero, where there is one number more."""
    count, number = 0, min(number, -number)
    rest = number
    while rest < 0 or count < least_digits:
        count, rest = count + 1, (rest + 9) // 10
    text[count] = 0
    for at in range(count):
        rest = (number + 9) // 10
        text[count - 1 - at], number = ZERO + 10 * rest - number, rest
