"""NVIDIA's own compiler accepts the generated kernels for an H100. This needs no GPU."""

import pytest

import opgraph as og
from gpu.devices import kernel_texts
from gpu.models import MODELS
from gpu.shapes import SHAPES
from gpu.table import BATCHES, programs_of, texts_of
from opgraph.compiler.ir.loops import Buffer, Sort
from opgraph.executor.cuda.codegen.prelude import module_text
from opgraph.executor.cuda.codegen.sorting import sort_passes
from opgraph.executor.cuda.runtime.driver import compile_module
from opgraph.framework.types.dtypes import INT64

_compiled = set()


def compiles(texts):
    """Rows of the table share many kernels, so each is compiled once."""
    new = [text for text in dict.fromkeys(texts) if text not in _compiled]
    text, names = module_text(new)
    cubin = compile_module(text, "sm_90")
    _compiled.update(new)
    return cubin.startswith(b"\x7fELF") and all(
        f".text.{name}\0".encode() in cubin for name in names
    )


@pytest.mark.parametrize("batch", BATCHES, ids=lambda batch: next(iter(batch)))
def test_the_op_table(batch):
    assert compiles(text for case in batch.values() for text in texts_of(programs_of(case)))


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    program, loss, _ = MODELS[name]()
    assert compiles(kernel_texts(program, [loss]))


@pytest.mark.parametrize("wide", [False, True], ids=["32 bits", "64 bits"])
def test_every_shape_of_kernel(program, fed, wide):
    texts = [
        text for build, _ in SHAPES.values() for text in kernel_texts(program, build(fed), wide)
    ]
    keys = Buffer("keys", INT64, 100)
    passes = sort_passes(Sort(keys, keys, 1, 100, ()), keys, 1, 100)
    assert compiles([*texts, *(source.text(wide) for source in passes)])


def test_an_error_is_reported_with_the_compilers_words():
    with pytest.raises(og.DeviceError, match=r'(?s)sm_90.*"missing" is undefined'):
        compiles(['extern "C" __global__ void KERNEL(int* x) { *x = missing; }'])
