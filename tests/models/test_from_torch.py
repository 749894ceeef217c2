"""Published architectures and weights, imported from PyTorch."""

import runpy
import tracemalloc
from pathlib import Path

import pytest
import torch
from peers.pytorch.architectures import ARCHITECTURES, QUICK, import_timm
from peers.pytorch.whole_models import assert_imports, assert_same
from torch.export import Dim
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import opgraph as og

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.filterwarnings("ignore:the program leaves out the .*Cache")
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in QUICK])
def test_architecture(name, tmp_path):
    assert_imports(ARCHITECTURES[name], tmp_path)


def test_distilbert_agrees_and_is_copied_once():
    def encoded(*sentences):
        return dict(
            tokenizer(
                list(sentences), padding=True, return_tensors="pt", return_token_type_ids=False
            )
        )

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    module = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    example, dims = encoded("Dull.", "A joy to watch."), [Dim("batch"), Dim("length", max=512)]
    exported = torch.export.export(
        module, (), example, dynamic_shapes=dict.fromkeys(example, tuple(dims))
    )
    tracemalloc.start()  # It counts NumPy's arrays, and not PyTorch's tensors.
    program = og.from_torch(exported)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 < peak / sum(x.nbytes for x in module.parameters()) < 1.1
    assert_same(program, module, encoded("Fine.", "It is long, but not bad.", "I left early."))


@pytest.mark.parametrize(("training", "dtype"), [(False, torch.float32), (True, torch.float64)])
def test_resnet18(training, dtype):
    torch.manual_seed(0)
    module = import_timm().create_model("resnet18.a1_in1k", pretrained=True).train(training)
    example, other = (torch.randn(batch, 3, 64, 64, dtype=dtype) for batch in (2, 3))
    program = og.from_torch(module.to(dtype), (example,), [{0: Dim("batch")}])
    assert_same(program, module, (other,))


def test_the_example_fine_tunes_a_classifier_and_gives_it_back():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "from_transformers.py")
    accuracy, difference = example["main"]()
    assert accuracy > 0.95
    assert difference < 1e-3
