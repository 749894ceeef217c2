"""Weight normalization. tests/peers compares its gradients."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import opgraph as og
from opgraph import nn

PLAIN = og.Executor(compile=False)
WEIGHT = np.array([[3, 4], [0, -2]], "float32")


def normalized():
    return nn.weight_norm(nn.Linear(2, 2, bias=False, weight_initializer=WEIGHT))


def test_the_layer_computes_what_it_did_and_training_resumes(program, exe, tmp_path):
    model = nn.Sequential(normalized())
    np.testing.assert_equal(dict(program.scope), {"0.weight_g": [[5], [2]], "0.weight_v": WEIGHT})
    y = model(og.eye(2))
    og.optimizer.SGD(1.0).minimize(og.sum(y))
    np.testing.assert_allclose(exe.run(program, {}, [y])[0], WEIGHT.T)
    np.testing.assert_allclose(program.scope["0.weight_g"], [[3.6], [3]], 1e-6)
    og.save(program, tmp_path / "m.opg")
    exe.run(loaded := og.load(tmp_path / "m.opg"))
    exe.run(program)
    np.testing.assert_equal(dict(loaded.scope), dict(program.scope))


def test_it_applies_within_a_model_to_that_layer_alone(program):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    before = model.freeze().state_dict()["0.weight"]
    nn.utils.weight_norm(model[0])
    outputs = PLAIN.run(program, {}, [model[0].weight, model[1].weight])
    np.testing.assert_allclose(outputs, [before, before], 1e-6)
    assert set(program.scope) == {"0.weight_g", "0.weight_v", "0.bias", "1.weight", "1.bias"}
    assert not any(x.trainable for x in model.parameters())


def test_a_stack_copies_it_and_a_branch_may_read_it_first(program):
    layer = nn.TransformerEncoderLayer(2, 1, 2)
    layer.linear1 = normalized()
    low, high = (x.linear1 for x in nn.TransformerEncoder(layer, 2).layers)
    program.scope[high.weight_g] = [[10], [4]]
    chosen = og.cond(og.constant(True), lambda: low.weight, lambda: high.weight)
    np.testing.assert_allclose(PLAIN.run(program, {}, [chosen, high.weight]), [WEIGHT, 2 * WEIGHT])


def test_a_file_may_have_the_names_of_a_parametrization(program, tmp_path):
    model, stored = nn.Sequential(normalized()), "0.parametrizations.weight.original"
    values = {f"{stored}0": np.ones((2, 1), "float32"), f"{stored}1": -WEIGHT}
    save_file(values, tmp_path / "m.safetensors")
    og.load_state(program, tmp_path / "m.safetensors")
    (weight,) = PLAIN.run(program, {}, [model[0].weight])
    np.testing.assert_allclose(weight, [[-0.6, -0.8], [0, 1]], 1e-6)


def test_a_graph_without_its_state_can_start_afresh(program):
    weight = nn.weight_norm(nn.Linear(300, 2)).weight
    fresh = og.Program.parse_from_string(program.serialize_to_string())
    lengths = np.linalg.norm(PLAIN.run(fresh, {}, [weight.name])[0], axis=1)
    np.testing.assert_allclose(lengths, 3**-0.5, 0.1)


def test_mistakes(program):
    layer = nn.Linear(2, 2)
    with pytest.raises(og.ArgumentError, match="takes a layer"):
        nn.weight_norm(layer.weight)
    with pytest.raises(og.ArgumentError, match="its own are weight, bias"):
        nn.weight_norm(layer, "kernel")
    with pytest.raises(og.ArgumentError, match="dim 2 is no axis"):
        nn.weight_norm(layer, dim=2)
    layer(og.eye(2))
    with pytest.raises(og.ProgramError, match="before the layer is called"):
        nn.weight_norm(layer)
    with pytest.raises(og.ArgumentError, match="its own are weight_g, weight_v"):
        nn.weight_norm(normalized())
    with pytest.raises(og.ProgramError, match="set weight_g and weight_v"):
        normalized().weight = layer.weight
