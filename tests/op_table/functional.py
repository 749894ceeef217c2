"""Rows for ops that have the name and the options of one in torch.nn.functional."""

from functools import partial

import opgraph as og

from . import Case, Refusal


def like_torch(name, inputs, reference, options=None, keywords=(), **fields):
    """A row for the op `name`, up to any "/". The last inputs go by `keywords`.

    `reference` gets the same arguments as the op.
    """
    op, options = name.partition("/")[0], options or {}
    renamed = {"dim" if key == "axis" else key: value for key, value in options.items()}

    def call(function, options, *values):
        split = len(values) - len(keywords)
        named = dict(zip(keywords, values[split:], strict=True))
        return function(*values[:split], **named, **options)

    def peer(torch, *tensors):
        return call(getattr(torch.nn.functional, op), renamed, *tensors)

    build = partial(call, getattr(og, op), options)
    return Case(name, build, inputs, partial(call, reference, options), **{"torch": peer} | fields)


def refused(name, inputs, words, named=(), **options):
    op = getattr(og, name.partition("/")[0])
    return Refusal(name, partial(op, **options), inputs, words, named)
