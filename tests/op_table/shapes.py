"""Rows for views, joining, padding and windows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import opgraph as og

from . import Case, Refusal, alike, booleans, integers, normal

X, MATRIX, EMPTY = normal(4, 3, 5), normal(6, 5), normal(0, 5)


def padded(mode, numpy_mode):
    return Case(
        f"pad_{mode}",
        lambda x: og.pad(x, (2, 1, 0, 2), mode),
        [X],
        lambda x: np.pad(x, [(0, 0), (0, 2), (2, 1)], numpy_mode),
        torch=lambda torch, x: torch.nn.functional.pad(x, (2, 1, 0, 2), mode),
        named=[0],
    )


def folded(windows, length, step, dilation):
    result = np.zeros((length, windows.shape[1]))
    for window, tap in np.ndindex(len(windows), windows.shape[-1]):
        result[window * step + tap * dilation] += windows[window, :, tap]
    return result


def stretched(x):

    return og.expand(x, (2, 4, 3))


ROWS = [
    alike(
        "reshape",
        lambda m, x: [m.reshape(x, (-1, 5)), m.reshape(x, (3, -1)), m.reshape(x.T, (-1,))],
        [normal(6, 5)],
        edges=[[EMPTY]],
        named=[0],
    ),
    alike(
        "transpose",
        lambda m, x: m.permute(x, (1, -1, 0)),
        [X],
        lambda x: x.transpose(1, 2, 0),
        named=[0],
    ),
    alike(
        "moving_axes",
        lambda m, x: [m.swapaxes(x, 0, -1), m.moveaxis(x, 0, 2), m.moveaxis(x, (2, 0), (0, 1))],
        [X],
        named=[0],
    ),
    alike("expand", lambda m, x: m.broadcast_to(x, (2, x.shape[0], 4)), [normal(3, 1)], named=[0]),
    Case(
        "expand_of_a_named_dim_that_is_one",
        stretched,
        [normal(1, 3)],
        lambda x: np.broadcast_to(x, (2, 4, 3)),
        torch=lambda torch, x: x.expand(2, 4, 3),
        named=[0],
        edges=[[normal(4, 3)]],
    ),
    Case(
        "expand_of_a_named_dim_that_is_equal",
        stretched,
        [normal(4, 3)],
        lambda x: np.broadcast_to(x, (2, 4, 3)),
        named=[0],
    ),
    alike(
        "broadcast_tensors",
        lambda m, x, y: m.broadcast_tensors(x, y),
        [normal(4, 1), integers(0, 9, 3)],
        np.broadcast_arrays,
        named=[0],
    ),
    alike(
        "squeeze",
        lambda m, x: [m.squeeze(x), m.squeeze(x, -1), m.squeeze(x, (0, 1))],
        [normal(3, 1, 2, 1)],
        lambda x: [x[:, 0, :, 0], x[..., 0], x[:, 0]],
        named=[0],
    ),
    alike(
        "unsqueeze",
        lambda m, x: [m.unsqueeze(x, 0), m.unsqueeze(x, -1)],
        [MATRIX],
        lambda x: [x[None], x[..., None]],
        named=[0],
        edges=[[2.0]],
    ),
    alike(
        "flatten",
        lambda m, x: [m.flatten(x), m.flatten(x, 1), m.unflatten(m.flatten(x, 0, 1), 0, (2, -1))],
        [X],
        lambda x: [x.ravel(), x.reshape(4, 15), x.reshape(2, 6, 5)],
        named=[0],
    ),
    alike(
        "flip", lambda m, x: [m.flip(x, (0,)), m.flip(x, (-1, 0))], [X], named=[0], edges=[[EMPTY]]
    ),
    alike(
        "narrow",
        lambda m, x: [m.narrow(x, 0, 1, 2), m.narrow(x, -1, -3, 2), m.narrow(x, 0, -2, 2)],
        [MATRIX],
        lambda x: [x[1:3], x[:, 2:4], x[-2:]],
        named=[0],
    ),
    alike(
        "concat",
        lambda m, x, y, z: [m.concat([x, y, x], 0), m.concat([z, x], -1)],
        [MATRIX, normal(2, 5), normal(6, 1)],
        named=[0, 2],
        edges=[[EMPTY, normal(2, 5), normal(0, 1)]],
    ),
    alike("concat_promotes", lambda m, x, y: m.concat([x, y]), [booleans(2), np.int16([3])]),
    alike(
        "stack",
        lambda m, x, y: [m.stack([x, y]), m.stack([x, y, x], -1)],
        [MATRIX, normal(6, 5, seed=1)],
        named=[0, 1],
        edges=[[1.0, 2.0]],
    ),
    alike("unbind", lambda m, x: m.unbind(x, 1), [X], lambda x: list(x.swapaxes(0, 1)), named=[0]),
    alike(
        "split",
        lambda m, x: [*m.split(x, 2, 1), m.split(x, [1, 0, 4], -1)[2]],
        [MATRIX],
        lambda x: [x[:, :2], x[:, 2:4], x[:, 4:], x[:, 1:]],
        named=[0],
    ),
    alike(
        "chunk",
        lambda m, x: [*m.chunk(x, 2), *m.chunk(x, 4, 1)],
        [normal(5, 5)],
        lambda x: [x[:3], x[3:], x[:, :2], x[:, 2:4], x[:, 4:]],
        named=[0],
        edges=[[EMPTY]],
    ),
    padded("constant", "constant"),
    padded("reflect", "reflect"),
    padded("replicate", "edge"),
    padded("circular", "wrap"),
    Case(
        "pad_a_named_dim",
        lambda x: [og.pad(x, (0, 0, 2, 1), mode) for mode in ("reflect", "replicate", "circular")],
        [MATRIX],
        lambda x: [np.pad(x, [(2, 1), (0, 0)], mode) for mode in ("reflect", "edge", "wrap")],
        named=[0],
    ),
    Case(
        "pad_to_a_length",
        lambda x: og.pad(x, [0, 4 - x.shape[0]]),
        [normal(2)],
        lambda x: np.r_[x, 0, 0],
        torch=lambda torch, x: torch.nn.functional.pad(x, [0, 4 - len(x)]),
        named=[0],
        edges=[[normal(6)], [normal(4)], [normal(0)]],
    ),
    Case(
        "pad_that_cuts",
        lambda x: [
            og.pad(x, (-1, 2), value=7.5),
            og.pad(x, (2, -1), "reflect"),
            og.pad(x, (2, -1), "circular"),
        ],
        [MATRIX],
        lambda x: [
            np.c_[x[:, 1:], np.full((6, 2), 7.5)],
            x[:, [2, 1, 0, 1, 2, 3]],
            x[:, [2, 3, 0, 1, 2, 3]],
        ],
        torch=lambda torch, x: [
            torch.nn.functional.pad(x, (-1, 2), value=7.5),
            torch.nn.functional.pad(x, (2, -1), "reflect"),
            torch.nn.functional.pad(x, (2, -1), "circular"),
        ],
        covers=["pad_axis", "slice"],
    ),
    alike(
        "roll",
        lambda m, x: [m.roll(x, 2, 0), m.roll(x, (-7, 1), (0, 1)), m.roll(x, 4)],
        [MATRIX],
        named=[0],
        edges=[[EMPTY]],
    ),
    alike(
        "tile",
        lambda m, x: [m.tile(x, (2,)), m.tile(x, (2, 3, 1)), m.tile(x, (0, 1))],
        [normal(2, 3)],
        named=[0],
    ),
    alike(
        "repeat_interleave",
        lambda m, x: [m.repeat_interleave(x, 2), m.repeat_interleave(x, 3, 0)],
        [normal(2, 3)],
        lambda x: [x.repeat(2), x.repeat(3, 0)],
        named=[0],
    ),
    Case(
        "unfold",
        lambda x: og.unfold(x, 0, 3, 2),
        [normal(8, 2)],
        lambda x: sliding_window_view(x, 3, 0)[::2],
        torch=lambda torch, x: x.unfold(0, 3, 2),
        named=[0],
    ),
    Case(
        "fold", lambda x: og.fold(x, 0, 10, 2, 2), [normal(3, 2, 3)], lambda x: folded(x, 10, 2, 2)
    ),
    Refusal("reshape_to_another_count", lambda x: og.reshape(x, [7, -1]), [X], ["reshape", "60"]),
    Refusal("reshape_with_two_unknowns", lambda x: og.reshape(x, [-1, -1]), [X], ["-1"]),
    Refusal("transpose_of_too_few", lambda x: og.transpose(x, [1, 0]), [X], ["each axis"]),
    Refusal("expand_of_two", stretched, [normal(2, 3)], ["expand", "2 != 4"]),
    Refusal("expand_of_a_fed_two", stretched, [normal(2, 3)], ["expand", "2 != 4"], named=[0]),
    Refusal("flatten_backwards", lambda x: og.flatten(x, 2, 1), [X], ["axis 2"]),
    Refusal("unsqueeze_too_far", lambda x: og.unsqueeze(x, 4), [X], ["axis 4"]),
    Refusal("movedim_unpaired", lambda x: og.movedim(x, (0, 1), 2), [X], ["movedim"]),
    Refusal("narrow_too_far", lambda x: og.narrow(x, 0, 3, 2), [X], ["beyond axis 0"], named=[0]),
    Refusal("concat_of_other_shapes", lambda *xs: og.concat(xs, 1), [MATRIX, EMPTY], ["6 != 0"]),
    Refusal("stack_of_other_shapes", lambda *xs: og.stack(xs), [MATRIX, EMPTY], ["one shape"]),
    Refusal("stack_of_none", lambda: og.stack([]), [], ["at least one"]),
    Refusal("split_that_is_short", lambda x: og.split(x, [1, 2]), [X], ["[1, 2]", "3 != 4"]),
    Refusal("split_of_a_named_dim", lambda x: og.split(x, 2), [X], ["og.chunk"], named=[0]),
    Refusal("split_by_zero", lambda x: og.split(x, 0), [X], ["at least 1"]),
    Refusal("no_chunks", lambda x: og.chunk(x, 0), [X], ["at least 1"]),
    Refusal("unbind_of_a_named_dim", og.unbind, [X], ["fixed size", "og.scan"], named=[0]),
    Refusal("pad_by_half_a_pair", lambda x: og.pad(x, [1]), [X], ["pair"]),
    Refusal("pad_mode", lambda x: og.pad(x, [1, 1], "edge"), [X], ["'edge'", "replicate"]),
    Refusal("pad_value_unused", lambda x: og.pad(x, [1, 1], "reflect", 3), [X], ["no value"]),
    Refusal("reflect_too_far", lambda x: og.pad(x, [5, 0], "reflect"), [X], ["too short"]),
    Refusal("pad_cuts_too_much", lambda x: og.pad(x, [-3, -3]), [X], ["-3", "axis 2"]),
    Refusal("roll_unpaired", lambda x: og.roll(x, (1, 2), 0), [X], ["one shift an axis"]),
    Refusal("tile_backwards", lambda x: og.tile(x, [-1]), [X], ["-1 times"]),
    Refusal("window_too_long", lambda x: og.unfold(x, 0, 5), [X], ["window", "5 > 4"]),
]
