"""`opgraph show`, and what all subcommands share."""

import pytest

import opgraph as og
from opgraph.tools.main import main

HEAD = """\
model.opg: graph and state at step 0, seed 5

Inputs
  x  float32[batch, 2]
  y  float32[batch]

Outputs
  scores  float32[batch]
  loss    float32[]

Parameters (2 values)
  w  float32[2]

Other state ("""


def test_it_lists_inputs_outputs_parameters_and_ops(opgraph, model):
    said = opgraph("show model.opg").stdout
    assert said.startswith(HEAD)
    title, *lines = said[said.index("Ops (") :].splitlines()
    assert title.startswith("Ops (4 forward, ")
    assert lines == [f"  {op}" for op in model.global_block().ops]


def test_a_summary_counts_ops(opgraph):
    said = opgraph("show model.pb --summary").stdout
    assert said.startswith("model.pb: graph only")
    assert ["dropout", "1"] in [line.split() for line in said.splitlines()]


def test_an_empty_program(opgraph):
    og.save(og.Program(), "empty.opg")
    assert opgraph("show empty.opg").stdout.count(": none") == 4
    assert "has no outputs" in opgraph("run empty.opg").stderr


def test_outputs_are_named_variables_and_end_results():
    with og.program_guard(og.Program()) as program:
        x = og.data("x", [2])
        hidden = og.exp(og.nn.Linear(2, 2)(og.dropout(x, 0.5))).named("layer_1")
        total = og.sum(hidden)
        og.gradients(total, x)
        og.optimizer.Adam(0.1, clip_grad_norm=1).minimize(total)
    for each in (program, program.clone(for_test=True)):
        assert [x.name for x in each.outputs()] == ["layer_1", total.name, "x@GRAD"]


@pytest.mark.parametrize("line", ["show odd.pb", "run odd.pb", "run odd.pb --fetch nothing"])
def test_names_from_a_file_stay_plain_text(opgraph, line):
    name = "\x1b]0;title\x07[red]\r\u202e"
    with og.program_guard(og.Program()) as program:
        og.data("nothing" + name, [name])
        og.exp(og.create_parameter([1], name=name)).named(f"{name}\n")
    og.save(program, "odd.pb")
    said = opgraph(line).output
    assert said.replace("\n", "").isprintable()
    assert r"\x1b]0;title\x07[red]\r\u202e" in said or "no variable named" in said


@pytest.mark.parametrize("command", main.commands)
def test_help_has_examples(opgraph, command):
    assert f"  opgraph {command} " in opgraph(f"{command} --help").stdout


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("graph", "assign(w, "),
        ("loops", "state w["),
        ("llvm", "define void"),
        ("assembly", "kernel:"),
    ],
)
def test_each_stage_of_compiling_can_be_shown(opgraph, stage, words):
    assert words in opgraph(f"show model.opg --stage {stage}").stdout


def test_a_step_in_test_mode_writes_no_state(opgraph):
    said = opgraph("show model.opg --stage graph --test --fetch scores").stdout
    assert "assign" not in said
    assert "rand" not in said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--stage ptx", "the device cpu has no stage ptx; use --device cuda"),
        ("--stage llvm --device cuda", "use --device cpu"),
        ("--stage loops --device tpu", "must be cpu, cuda or cuda:N"),
    ],
)
def test_a_stage_needs_its_device(opgraph, options, words):
    assert words in opgraph(f"show model.opg {options}").stderr
