"""Building a program: names, its text, and errors that point at the user's line."""

import copy
import inspect
import pickle
import threading

import numpy as np
import pytest

import opgraph as og


def here(offset=0):
    return f"test_program.py:{inspect.currentframe().f_back.f_lineno + offset}"


def test_each_program_numbers_its_own_names():
    def names():
        with og.program_guard(og.Program()) as program, og.name_scope("a"), og.name_scope("b"):
            og.exp(og.exp(og.create_parameter([1])))
        return list(program.global_block().vars)

    assert names() == names() == ["a.b.parameter_0", "a.b.exp_0", "a.b.exp_1"]


def test_a_generated_name_avoids_the_users(program):
    assert og.exp(og.data("exp_0", [1])).name == "exp_1"


def test_renaming_state_keeps_its_value_and_reaches_clones(program):
    w = og.create_parameter([1], name="old")
    program.scope["old"], clone = [5], program.clone()
    assert w.named("new") is w
    assert (dict(clone.scope), clone.var(w).name) == ({"new": [5]}, "new")


def test_parameters_stay_in_the_order_of_their_making(program):
    first, _ = og.create_parameter([1]), og.create_parameter([1], name="second")
    first.named("first")
    for each in (
        program,
        program.clone(),
        program.parse_from_string(program.serialize_to_string()),
    ):
        assert [x.name for x in each.parameters()] == ["first", "second"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_pythons_ways_of_copying_point_to_ours(program, duplicate):
    with pytest.raises(og.ProgramError, match=r"program\.clone\(\).*og\.save"):
        duplicate(program)


def test_state_cannot_take_the_name_of_a_clones_state(program):
    with og.program_guard(program.clone()) as clone:
        og.create_parameter([1], name="theirs", initializer=1)
    with pytest.raises(og.ProgramError, match="'theirs' is taken"):
        og.create_parameter([1], name="ours", initializer=2).named("theirs")
    assert dict(clone.scope) == {"theirs": [1], "ours": [2]}


def test_a_taken_name_is_refused_with_its_line(program):
    x = og.data("x", [1])
    og.exp(x).named("y")
    with pytest.raises(og.ProgramError, match=rf"'y' is taken .*built at {here(-1)}"):
        og.log(x).named("y")


def test_an_unknown_name_gets_a_suggestion(program):
    og.data("logits", [1])
    with pytest.raises(og.NotFoundError, match="'logit'; did you mean 'logits'"):
        program.var("logit")


def test_outside_a_guard_ops_follow_their_operands():
    with og.program_guard(og.Program()) as program:
        x = og.data("x", [1])
    assert (x + 1).program is program is not og.default_main_program()


def test_variables_of_two_programs_do_not_mix(program):
    with og.program_guard(og.Program()):
        other = og.data("x", [1])
    with pytest.raises(og.ProgramError, match="belongs to another program"):
        og.data("x", [1]) + other


def test_a_guard_holds_for_its_own_thread(program):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(og.default_main_program()))
    thread.start()
    thread.join()
    assert seen[0] is not program is og.default_main_program()


def test_text_is_one_line_an_op(program):
    x, w = og.data("x", ["batch", 4]), og.create_parameter([4, 2], name="w")
    og.softmax(x @ w, axis=0).named("two\nlines")
    line = here(-1)
    assert str(program).splitlines() == [
        "data x: float32[batch, 4]",
        "parameter w: float32[4, 2]",
        f"matmul_0: float32[batch, 2] = matmul(x, w)  # {line}",
        f"two\\nlines: float32[batch, 2] = softmax(matmul_0, axis=0)  # {line}",
    ]


def test_networkx_has_an_edge_for_each_read_and_write(program):
    (og.data("x", [1]) * og.data("y", [1])).named("z")
    graph = program.to_networkx()
    assert set(graph.edges) == {("x", 0), ("y", 0), (0, "z")}
    assert graph.nodes[0]["type"] == "multiply"


def test_a_shape_error_names_the_op_the_variables_and_the_line(program):
    hidden, w = og.data("hidden", ["batch", 128]), og.create_parameter([64, 10], name="w")
    with pytest.raises(og.ShapeError) as caught:
        hidden @ w
    assert str(caught.value) == (
        "matmul cannot multiply hidden float32[batch, 128] by w float32[64, 10]: 128 != 64\n"
        f"  built at {here(-3)}"
    )


def test_a_failed_run_names_the_line_that_built_the_op(program, exe):
    picked = og.index_select(og.data("x", [3]), 0, og.data("ids", [1], "int64"))
    line = here(-1)
    with pytest.raises(og.RunError, match=rf"(?s)5.*built at {line}$"):
        exe.run(program, {"x": np.ones(3), "ids": [5]}, [picked])


def test_a_second_assign_names_both_lines(program):
    state = og.create_global_var([], 0)
    og.assign(state, 1)
    with pytest.raises(og.ProgramError, match=f"twice: at {here(-1)} and at {here(1)}"):
        og.assign(state, 2)


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [(bool, "og.cond"), (np.asarray, "Executor.run"), (list, "og.scan")],
)
def test_a_variable_is_no_value(program, misuse, remedy):
    with pytest.raises(og.Error, match=remedy):
        misuse(og.data("x", ["n"]))


def test_a_variable_hashes_by_identity_and_outranks_numpy(program):
    x = og.data("x", [2])
    assert (x == x).op.type == "equal"
    assert (np.ones(2) + x).op.type == "add"
    assert len({x, x, og.identity(x)}) == 2
