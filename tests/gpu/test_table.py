"""Every row of the op table, with its gradients and edge cases, against the reference kernels."""

import functools

import pytest
from op_table import Refusal, rows
from op_table.harness import Built, as_list, assert_all_close, in_dtype

import opgraph as og
from gpu.devices import REAL, drivers, executor_on, nvrtc_accepts
from gpu.table import BATCHES, programs_of, texts_of


@functools.lru_cache(maxsize=1)
def prepared(batch):
    """The programs of a batch of rows, with all their kernels compiled at once."""
    found = {key: programs_of(case) for key, case in BATCHES[batch].items()}
    texts = [text for programs in found.values() for text in texts_of(programs)]
    with (driver := drivers()[0]).active():
        driver.load(texts)
    assert REAL or nvrtc_accepts(texts)
    return found


@pytest.mark.parametrize(
    ("batch", "key"),
    [
        pytest.param(number, key, id=key, marks=pytest.mark.xdist_group(str(number)))
        for number, batch in enumerate(BATCHES)
        for key in batch
    ],
)
def test_gpu_equals_reference(batch, key):
    driver = drivers()[-(len(key) % 2)]
    executors = [executor_on(driver), executor_on(driver, compile=False)]
    for built, fetches, samples in prepared(batch)[key]:
        for arrays in samples:
            expected = built.run(arrays, fetches)
            for executor in executors:
                found = built.run(arrays, fetches, executor=executor)
                assert_all_close(found, expected, f"compile={executor.compile}, {built.inputs}:")


@pytest.mark.parametrize("row", rows(Refusal).values(), ids=list(rows(Refusal)))
def test_refusal(row, gpu):
    arrays = in_dtype(row.inputs, "float32")
    with pytest.raises(og.Error) as caught:
        built = Built(row, arrays, named=True)
        built.run(arrays, built.outputs, executor=gpu)
    for words in as_list(row.words):
        assert words in str(caught.value)
