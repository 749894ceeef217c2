"""Ways to damage bytes, text, JSON values and protobuf messages."""

import math
import re

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

SMALL = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, 7, -9]
HUGE = [33, 255, 70_000, 10**7, 2**31 - 1, 2**31, 2**32, 10**12, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, -0.0, -1.0, 0.5, 2.0, 1e-320, 1e30, -1e30, 1e308, math.inf, -math.inf, math.nan]
WORDS = [
    *["", " ", "\0", "\n", '"', "{}", "%s", "../x", "/", "-1", "9" * 30, "9" * 5000, "\u0663"],
    *["object", "O", "V9999999999", "i4,i4", "(9999999,)f4", "bool", "int8", "int64", "float16"],
    *["bfloat16", "float64", "->", "ii->i", "a" * 300, "sum", "max", "reflect", "none", "nan"],
]


def integer(rng, old=0):
    return rng.choice([*rng.choices(SMALL, k=3), *rng.choices(HUGE, k=2), old + 1, old - 1, -old])


def damaged_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at = rng.randrange(min(len(content), rng.choice([200, 10**9])) + 1)
        span, other = slice(at, at + rng.choice([1, 2, 8, 100])), rng.randrange(len(content) + 1)
        match rng.randrange(8):
            case 0:
                del content[at:]
            case 1:
                del content[span]
            case 2:
                content[span] = content[other:][: len(content[span])]
            case 3:
                content[span] = rng.choice([b"\0", b"\xff", b"\x7f"]) * len(content[span])
            case 4:
                content[at:at] = rng.randbytes(rng.choice([1, 4]))
            case _ if at < len(content):
                content[at] ^= 1 << rng.randrange(8)
    return bytes(content)


def damaged_text(rng, text):
    tokens = re.findall(r"[\w.+-]+|.", text, re.DOTALL)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, count = rng.randrange(len(tokens)), rng.choice([1, 1, 2, 70, 5000])
        source = rng.choice([tokens, tokens, WORDS, SMALL, HUGE, REALS, "\r\n\t,;|\"'[]{}#"])
        new = str(rng.choice(source))
        tokens[at] = rng.choice(["", tokens[at]]) + (new * count)[:20_000]
    return "".join(tokens)


def damaged_value(rng, value):
    """A copy of lists, tuples and dicts, with one part of them changed."""
    if isinstance(value, (dict, list, tuple)) and value and rng.random() < 0.9:
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
        copy[key] = damaged_value(rng, copy[key])
        if rng.random() < 0.05:
            del copy[key]
        return type(value)(copy)
    if isinstance(value, int) and rng.random() < 0.8:
        return integer(rng, value)
    deep = value
    for _ in range(rng.choice([1, 70, 400])):
        deep = [deep]
    return rng.choice([None, True, {}, [], deep, integer(rng), *map(rng.choice, (REALS, WORDS))])


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _messages(inner)


def _is_list(message, field):
    return hasattr(getattr(message, field.name), "extend")


def damage_message(rng, root, favoured):
    """Change one field. Mostly it is in a message whose type is one of `favoured`."""
    messages = list(_messages(root))
    choice = [m for m in messages if m.DESCRIPTOR.name in favoured] if rng.random() < 0.7 else []
    message = rng.choice(choice or messages)
    present = [field for field, _ in message.ListFields()]
    if choice:  # Names and types would only be refused, before an op sees a value.
        present = [field for field in present if field.name not in ("name", "type", "tuple")]
    field = rng.choice(present if present and rng.random() < 0.9 else message.DESCRIPTOR.fields)
    try:
        if _is_list(message, field):
            _damage_list(rng, getattr(message, field.name), field, messages)
        elif rng.random() < 0.1:
            message.ClearField(field.name)
        elif field.message_type:
            getattr(message, field.name).ParseFromString(_other(rng, field, None, messages))
        else:
            setattr(message, field.name, _other(rng, field, getattr(message, field.name), messages))
    except (ValueError, TypeError):  # The field cannot hold that value.
        damage_message(rng, root, favoured)


def _damage_list(rng, items, field, messages):
    at, action = rng.randrange(max(len(items), 1)), rng.randrange(5) if items else 0
    if action == 1:
        del items[at]
    elif action == 2:
        items.reverse()
    elif field.message_type:
        content = _other(rng, field, None, messages)
        (items[at] if action else items.add()).ParseFromString(content)
    elif action:
        items[at] = _other(rng, field, items[at], messages)
    else:
        items.extend([_other(rng, field, None, messages)] * rng.choice([1, 1, 1, 40]))


def _other(rng, field, old, messages):
    """Another value for a field. One from elsewhere in the file makes cycles and dangling names."""
    if field.message_type:
        alike = [m for m in messages if m.DESCRIPTOR is field.message_type]
        return rng.choice(alike).SerializeToString() if alike else b""
    match field.type:
        case FieldDescriptor.TYPE_STRING:
            holders = [m for m in messages if m.DESCRIPTOR is field.containing_type]
            held = getattr(rng.choice(holders), field.name)
            others = [held] if isinstance(held, str) else list(held)
            return rng.choice(others if others and rng.random() < 0.6 else WORDS)
        case FieldDescriptor.TYPE_BYTES:
            if old and len(old) % 8 == 0 and rng.random() < 0.7:  # It may hold int64s.
                at, number = 8 * rng.randrange(len(old) // 8), integer(rng)
                return old[:at] + number.to_bytes(8, "little", signed=True) + old[at + 8 :]
            return rng.choice([damaged_bytes(rng, old or b""), rng.choice(WORDS).encode()])
        case FieldDescriptor.TYPE_BOOL:
            return not old
        case FieldDescriptor.TYPE_FLOAT | FieldDescriptor.TYPE_DOUBLE:
            return rng.choice(REALS)
    return integer(rng, old or 0)
