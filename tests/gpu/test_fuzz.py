"""Random programs, with the limits scaled down so that small ones are cut up as large ones are."""

import pytest
from fuzz.check import Runner, assert_as_close, runs_of
from fuzz.generator import Generator

import opgraph as og
from gpu.devices import drivers, using

SCALED_DOWN = {
    "compiler.groups.GPU_CHUNK_WORK": 100,
    "compiler.groups.GPU_FEWEST_ROWS": 2,
    "compiler.nests.SMALL": 4,
    "executor.cuda.rows.MOST_BLOCKS": 3,
    "executor.cuda.rows.SHARED_BYTES": 256,
}


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed, monkeypatch):
    for name, value in SCALED_DOWN.items() if seed % 4 >= 2 else ():
        monkeypatch.setattr(f"opgraph.{name}", value)
    made = Generator(seed)
    reference, wide = Runner(made, compile=False), Runner(Generator(seed, True), compile=False)
    with using(drivers()[-(seed % 2)]):
        gpu = Runner(made, place=og.CUDAPlace(0))
    for number, run in enumerate(runs_of(made, seed)):
        expected, exact, found = (runner.run(number, *run) for runner in (reference, wide, gpu))
        if isinstance(expected, og.Error) or isinstance(found, og.Error):
            assert type(found) is type(expected), f"{found!r:.300} for {expected!r:.300}"
            continue
        for name, precise in zip(expected, exact.values(), strict=True):
            assert_as_close(found[name], expected[name], precise, f"run {number}, {name}")
