"""NVIDIA's own compiler accepts the generated kernels for an H100. This needs no GPU."""

import pytest

import opgraph as og
from gpu.devices import kernel_texts, nvrtc_accepts
from gpu.shapes import SHAPES, attention, with_gradients
from opgraph.compiler.ir.loops import Buffer, Sort
from opgraph.executor.cuda.codegen.sorting import sort_passes, spares_of
from opgraph.framework.types.dtypes import INT64


def test_every_shape_of_kernel_with_indices_of_64_bits(program, fed):
    texts = [
        text for build, _ in SHAPES.values() for text in kernel_texts(program, build(fed), True)
    ]
    keys = Buffer("keys", INT64, 100)
    passes = sort_passes(sort := Sort(keys, keys, 1, 2000, ()), spares_of(sort), 1, 2000)
    assert nvrtc_accepts([*texts, *(source.text(True) for source in passes)])


def test_tiled_attention(program, fed):
    texts = kernel_texts(program, with_gradients(attention, *[[1, 512, 8]] * 3)(fed))
    assert "auto dots" in "".join(texts) and nvrtc_accepts(texts)


def test_an_error_is_reported_with_the_compilers_words():
    with pytest.raises(og.DeviceError, match=r'(?s)sm_90.*"missing" is undefined'):
        nvrtc_accepts(['extern "C" __global__ void KERNEL(int* x) { *x = missing; }'])
