"""Nesting, names, sharing and freezing."""

import copy

import numpy as np
import pytest
from safetensors.numpy import save_file

import opgraph as og
from opgraph import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return og.relu(self.fc(x))


class Net(nn.Module):
    def __init__(self):
        self.fc = nn.Linear(2, 2)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.scale = og.create_parameter([], initializer=1)

    def forward(self, x):
        for layer in [self.fc, *self.blocks]:
            x = layer(x)
        return x * self.scale


NET = ["fc.weight", "fc.bias", "blocks.0.fc.weight", "blocks.1.fc.weight", "scale"]


def names(program):
    assert {x.name for x in program.states()} == set(program.scope)
    return sorted(program.scope)


def test_names_follow_the_nesting(program):
    net = Net()
    assert [x.name for x in net.parameters()] == [path for path, _ in net.named_parameters()] == NET
    assert names(program) == sorted(NET)
    assert "  blocks: ModuleList(\n    0: Block(\n      fc: Linear(weight: float32[2, 2])" in str(
        net
    )


def test_models_in_one_program_do_not_clash(program):
    _, second, third = Net(), Net(), Net().named("critic")
    with og.name_scope("teacher"):
        fourth = Net()
    singles = [nn.Linear(1, 1).weight.name for _ in range(2)]
    assert singles == ["linear_0.weight", "linear_1.weight"]
    for net, prefix in [(second, "net_1."), (third, "critic."), (fourth, "teacher.")]:
        assert [x.name for x in net.parameters()] == [prefix + name for name in NET]
    with pytest.raises(og.ProgramError, match="'critic' is taken"):
        second.named("critic")
    with pytest.raises(og.ProgramError, match="named by the layer that holds it"):
        second.fc.named("other")


def test_a_model_built_again_has_the_same_names_and_values():
    def build(seed):
        with og.program_guard(og.Program(seed)) as program:
            Net(), Net()
        return {name: program.scope[name].tolist() for name in program.scope}

    first = build(0)
    assert first == build(0) != build(1)
    assert first["fc.weight"] != first["net_1.fc.weight"]


def test_weights_that_are_read_before_they_are_nested_still_differ(program):
    class Halved(Block):
        def __init__(self):
            super().__init__()
            self.name = "any attribute is the user's own"
            self.load_state_dict({name: x / 2 for name, x in self.state_dict().items()})

    model = nn.Sequential(Halved(), Halved(), Halved())
    assert len({x.tobytes() for x in model.state_dict().values()}) == 3


def test_lists_dicts_and_later_additions_are_named(program):
    model = nn.Module()
    model.plain = [Block(), {"a": Block()}]
    model.keyed = nn.ModuleDict({"b": Block()})
    model.keyed["c"] = Block()
    model.chain = nn.Sequential({"d": Block(), "act": og.tanh}).append(Block())
    paths = ["chain.2", "chain.d", "keyed.b", "keyed.c", "plain.0", "plain.1.a"]
    assert names(program) == [f"{path}.fc.weight" for path in paths]
    assert model.chain[0] is model.chain.d is model.chain[:2][0]
    assert model.keyed.keys() == ["b", "c"]


def test_a_name_that_the_user_chose_stays(program):
    block = Block()
    block.fc.weight.named("mine")
    block.gain = og.create_parameter([], name="gain")
    nn.Sequential(block)
    assert names(program) == ["gain", "mine"]


def test_a_layer_can_be_replaced_or_wrapped(program):
    net = Net()
    old, value = net.fc, program.scope["fc.weight"]
    net.fc = nn.Sequential(nn.ReLU(), net.fc)
    assert old.weight.name == "fc.1.weight"
    net.fc[1] = nn.Linear(2, 2)
    old(og.ones([2]))
    assert (net.fc[1].weight.name, old.weight.name) == ("fc.1.weight", "linear_1.weight")
    np.testing.assert_array_equal(program.scope[old.weight], value)


def test_a_replaced_layer_that_nothing_uses_leaves_the_program(program):
    net = Net()
    old, kept = net.state_dict(), net.blocks[1].fc
    net.fc = nn.Linear(2, 3)
    net.blocks = nn.ModuleList([Block()])
    assert names(program) == sorted([*NET[:3], "scale"])
    assert sorted(program.scope) == names(program)
    assert program.scope["fc.weight"].shape == (3, 2)
    assert not np.array_equal(program.scope["blocks.0.fc.weight"], old["blocks.0.fc.weight"])
    np.testing.assert_array_equal(program.scope[kept.weight], old["blocks.1.fc.weight"])
    net.blocks.append(kept)
    assert program.var("blocks.1.weight") is kept.weight


def test_a_replaced_layer_that_was_called_stays(program, exe):
    model = nn.Sequential(nn.Linear(1, 1, False, weight_initializer=2))
    before = model(og.ones([1]))
    model[0] = nn.Linear(1, 1, False, weight_initializer=3)
    assert model[0].weight.name == "0.weight"
    assert exe.run(program, fetch_list=[before, model(og.ones([1]))]) == [2, 3]


def test_a_shared_layer_has_one_name(program):
    shared = Block()
    first, second = nn.Sequential(shared, shared), nn.Sequential(nn.ReLU(), shared)
    assert names(program) == ["0.fc.weight"]
    assert first.parameters() == second.parameters()
    assert list(second.state_dict()) == ["1.fc.weight"]


def test_a_child_may_refer_to_its_parent(program):
    net = Net()
    net.blocks[0].parent = net
    assert names(program) == sorted(NET)
    assert len(net.parameters()) == len(NET)


def test_a_weight_that_tying_replaces_leaves_the_program(program):
    net = Net()
    net.blocks[1].fc.weight = net.fc.weight
    assert names(program) == sorted(set(NET) - {"blocks.1.fc.weight"})
    net.load_state_dict({**net.state_dict(), "blocks.1.fc.weight": np.eye(2)})
    np.testing.assert_array_equal(program.scope["fc.weight"], np.eye(2))


def test_a_replaced_weight_leaves_whatever_refers_to_it_and_returns_when_read(program, exe):
    net = Net()
    held, value = net.fc.weight, program.scope["fc.weight"]
    net.fc.weight = net.blocks[0].fc.weight
    assert len(names(program)) == len(NET) - 1
    np.testing.assert_array_equal(exe.run(program, {}, [held * 2])[0], value * 2)
    assert len(names(program)) == len(NET)


def test_a_replaced_weight_that_is_still_used_stays(program, exe):
    layer = nn.Linear(1, 1, bias=False, weight_initializer=2)
    before = layer(og.ones([1]))
    layer.weight = og.create_parameter([1, 1], initializer=3)
    assert layer.weight.name == "linear_0.weight"
    assert len(names(program)) == 2
    assert exe.run(program, fetch_list=[before, layer(og.ones([1]))]) == [2, 3]


def test_a_layer_called_twice_shares_its_weights(program, exe):
    layer = nn.Linear(1, 1, bias=False, weight_initializer=3)
    ((_, gradient),) = og.append_backward(layer(layer(og.ones([1]))))
    assert exe.run(program, fetch_list=[gradient]) == [6]


def test_ops_carry_the_name_of_their_layer(program):
    Net()(og.data("x", [2]))
    scopes = [(op.type, op.name_scope) for op in program.global_block().ops]
    assert scopes[:3] == [("linear", "fc."), ("linear", "blocks.0.fc."), ("relu", "blocks.0.")]
    assert scopes[-1] == ("multiply", "")


def test_a_layer_builds_into_its_inputs_program_outside_a_guard():
    with og.program_guard(og.Program()) as program:
        net, x = Net(), og.data("x", [2])
    assert net(x).program is program


def test_published_weights_load_by_name(program, exe, tmp_path):
    y = Net()(og.ones([2]))
    values = [np.eye(2), np.ones(2), 2 * np.eye(2), 3 * np.eye(2), np.array(0.5)]
    save_file(dict(zip(NET, values, strict=True)), tmp_path / "net.safetensors")
    og.load_state(program, tmp_path / "net.safetensors")
    np.testing.assert_array_equal(exe.run(program, fetch_list=[y])[0], [6, 6])


def test_a_state_dict_that_does_not_fit_changes_nothing(program):
    layer = nn.Linear(1, 2, weight_initializer=1)
    with pytest.raises(og.NotFoundError, match=r"missing \['bias'\], extra \['bais'\]"):
        layer.load_state_dict({"weight": np.zeros((2, 1)), "bais": np.zeros(2)})
    with pytest.raises(og.FeedError, match="bias"):
        layer.load_state_dict({"weight": np.zeros((2, 1)), "bias": np.zeros(3)})
    assert layer.state_dict()["weight"].tolist() == [[1], [1]]
    layer.load_state_dict({"bias": [4, 5]}, strict=False)
    assert layer.state_dict()["bias"].tolist() == [4, 5]


def test_a_frozen_layer_is_not_trained(program):
    net = Net()
    net.freeze().blocks.unfreeze()
    pairs = og.optimizer.SGD(0.1).minimize(og.sum(net(og.ones([2]))))
    assert [x.name for x, _ in pairs] == [x.name for x in program.global_block().writes] == NET[2:4]
    with pytest.raises(og.ProgramError, match="freeze it before minimize"):
        net.freeze()


def test_many_layers_get_distinct_names(program):
    layers = [nn.Linear(1, 1, bias=False) for _ in range(300)]
    assert [layer.full_name for layer in layers] == [f"linear_{n}" for n in range(300)]


def test_misuse_is_explained(program):
    with pytest.raises(og.ProgramError, match="Module has no forward"):
        nn.Module()(og.ones([1]))
    with pytest.raises(og.ProgramError, match="cannot be copied"):
        copy.deepcopy(Block())
    with pytest.raises(og.ShapeError, match=r"fc\.weight(.|\n)*test_module\.py"):
        Net()(og.ones([3]))
    block = Block()
    with og.program_guard(og.Program()), pytest.raises(og.ProgramError, match="another program"):
        block(og.ones([2]))


def test_a_replaced_layer_leaves_though_it_refers_to_itself(program):
    class Head(nn.Linear):
        def __init__(self, size):
            super().__init__(2, size)
            self.project = self.forward

    model = nn.Module()
    model.head = Head(3)
    model.head = Head(4)
    assert [x.shape for x in program.parameters()] == [(4, 2), (4,)]


def test_appending_to_a_slice_replaces_no_layer():
    assert list(nn.Sequential(og.relu, og.tanh, og.exp)[1:].append(og.sin)) == [
        og.tanh,
        og.exp,
        og.sin,
    ]
