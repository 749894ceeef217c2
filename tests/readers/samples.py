"""For each reader, a function that writes a good file with one kind of damage."""

import collections
import contextlib
import functools
import io
import json
import warnings
import zipfile
from unittest import mock

import numpy as np
import onnx
import pandas as pd
import safetensors.numpy
from google.protobuf import text_format
from onnx_texts import model_of
from op_table import Case, rows
from op_table.harness import Built, in_dtype

import opgraph as og
from opgraph.compiler.passes.selection import decompose
from opgraph.framework.io import archive, desc_reader, desc_writer
from opgraph.framework.rewrite import prune, replay
from opgraph.proto.framework_pb2 import ProgramDesc

from .mutations import HUGE, SMALL, damage_message, damaged_bytes, damaged_text, damaged_value

SIZES = ("SizeDesc", "ExpressionDesc")
ARRAY = np.arange(12, dtype=np.float32).reshape(4, 3) / 2
TABLES = [
    "a,b,c\n1,2.5,3\n4,5,-6e2\n7,8,9\n",
    'Title\r\n\r\n;"a";"b";c\r\n0;1.234,5;"2,5";true\r\n1;4;5;6\r\n',
    "sep=\t\n" + "1\t2\t9007199254740993\n" * 500,
    "# a b c\n 1.0  2.0 3.0\n4 5 inf\n",
]
VALUES = [ARRAY.tolist(), {"x": ARRAY.tolist(), "note": "a"}, [{"a": 1, "b": "2", "c": 3.5}] * 3]
ONNX_GRAPHS = [
    """(float[n, 1, 4, 4] x) => (float[n, 2] y) <float[2, 1, 1, 2] w = {1, 2, 3, 4}> {
        convolved = Conv<pads = [0, 1, 0, 0], strides = [1, 1]>(x, w)
        pooled = MaxPool<kernel_shape = [4, 4]>(convolved)
        rows = Shape<end = 1>(x)
        rest = Constant<value_ints = [-1]>()
        shape = Concat<axis = 0>(rows, rest)
        flat = Reshape(pooled, shape)
        y = local.twice(flat)
    }
    <domain: "local", opset_import: ["": 21]> twice(a) => (b) { b = Add(a, a) }""",
    """(float[3] x) => (float[3] y, float[2, 3] ys) <int64 trips = {2}, bool go = {1}> {
        y, ys = Loop(trips, go, x) <body = step(int64 i, bool on, float[3] v)
                => (bool next, float[3] new, float[3] seen) {
            next = Identity(on)
            seen = Softmax<axis = 0>(v)
            new = If(on) <
                then_branch = a() => (float[3] t) { t = Mul(v, x) },
                else_branch = b() => (float[3] u) { u = Neg(v) }
            >
        }>
    }""",
]


def training_program():
    with og.program_guard(og.Program()) as program:
        x, y = og.data("x", ["batch", 4]), og.data("y", ["batch"], "int64")
        layer = og.nn.Linear(4, 4, bias_initializer=np.ones(4))
        h = og.cond(og.sum(x) > 0, lambda: og.dropout(layer(x), 0.5), lambda: x)
        h, _ = og.scan(lambda h, t: (h * t, None), h, og.constant([0.5, 2]))
        og.optimizer.SGD(0.1, momentum=0.9).minimize(og.cross_entropy(h[::2], y[::2]))
    return program


@functools.cache
def _cases():
    return list(rows(Case).values())


def _program(rng):
    """A row of the op table, perhaps with its gradient, so that every op's attributes are met."""
    if rng.random() < 0.15:
        return training_program()
    case = rng.choice(_cases())
    built = Built(case, in_dtype(case.inputs, "float32"), named=rng.random() < 0.5)
    if rng.random() < 0.3:
        built.differentiate(built.outputs, weighted=False)
    return built.program if built.program.states() or rng.random() < 0.5 else _flat(built.program)


def _flat(program):
    """With the primitives that composites are made of, since a file may name those too."""
    inputs = program.inputs()
    graph = decompose(prune(program.global_block(), inputs, program.outputs()))
    with og.program_guard(og.Program()) as flat:
        replay(graph, [og.data(x.name, x.shape, x.dtype) for x in inputs])
    return flat


def _description(rng, program):
    desc = desc_writer.describe(program)
    for _ in range(rng.choice([1, 1, 2, 4])):
        damage_message(rng, desc, rng.choice([("ValueDesc", "Items", "ArrayDesc")] * 3 + [SIZES]))
    return _with_true_types(desc) if rng.random() < 0.7 else desc


def _with_true_types(desc):
    """Declare what the ops now give, so that they are not refused for that."""
    unchecked = mock.patch.object(desc_reader._Reader, "compare_outputs", lambda *_: None)
    with unchecked, contextlib.suppress(og.Error):
        return desc_writer.describe(desc_reader.rebuild(og.Program, desc))
    return desc


@functools.cache
def attribute_sites():
    """For each op's attribute that holds numbers, the programs that have it. It takes seconds."""
    sites = collections.defaultdict(list)
    for case in _cases():
        program = Built(case, in_dtype(case.inputs, "float32")).program
        for form in [program] if program.states() else [program, _flat(program)]:
            content = (desc := desc_writer.describe(form)).SerializeToString()
            for position, op in enumerate(desc.blocks[0].ops):
                for number, item in enumerate(op.attributes):
                    if _integers(item.value):
                        sites[op.type, item.name].append((content, position, number))
    return list(sites.values())


def _integers(value):
    inner = [found for item in value.tuple.items for found in _integers(item)]
    return [value] if value.HasField("integer") else inner


def attributes(rng, path):
    """Each attribute is as likely as any other, however rare its op is."""
    content, position, number = rng.choice(rng.choice(attribute_sites()))
    desc = ProgramDesc.FromString(content)
    values = _integers(desc.blocks[0].ops[position].attributes[number].value)
    new = rng.choice([*HUGE, *HUGE, *SMALL])
    for value in rng.choice([values, [rng.choice(values)]]):
        value.integer = new
    return _with_true_types(desc).SerializeToString()


def pb(rng, path):
    program = _program(rng)
    if rng.random() < 0.15:
        return damaged_bytes(rng, program.serialize_to_string())
    return _description(rng, program).SerializeToString()


def pbtxt(rng, path):
    if rng.random() < 0.3:
        return text_format.MessageToString(_description(rng, _program(rng))).encode()
    og.save(_program(rng), path)
    return _as_text(rng, path.read_text())


def _as_text(rng, text):
    if rng.random() < 0.3:
        return damaged_bytes(rng, text.encode(rng.choice(["utf-8", "utf-8", "utf-16"])))
    return damaged_text(rng, text).encode()


def opg(rng, path):
    program = training_program()
    state = {x.name: program.scope[x] for x in program.states()}
    graph, kind = program.serialize_to_string(), rng.randrange(4)
    if kind == 0:
        graph = _description(rng, program).SerializeToString()
    elif kind == 1:
        name, other = rng.choices(list(state), k=2)
        state[rng.choice([name, name, "extra"])] = state.pop(other).astype(rng.choice("fdeiIF?"))
    archive.write_archive(path, graph, state, 3, [], {})
    return path.read_bytes() if kind < 2 else _as_safetensors(rng, path.read_bytes())


def _as_safetensors(rng, content):
    if rng.random() < 0.4:
        return damaged_bytes(rng, content)
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if "__metadata__" in header and rng.random() < 0.5:
        fields = json.loads(header["__metadata__"]["opgraph"])
        del fields["checksum"]
        fields = damaged_value(rng, fields)
        with contextlib.suppress(TypeError, RecursionError):  # Its own checksum is made right.
            fields = json.loads(archive.Manifest(**fields).to_json())
        header["__metadata__"]["opgraph"] = json.dumps(fields)
    else:
        header = damaged_value(rng, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]


def tensors(rng, path):
    array = ARRAY.astype(rng.choice("fdeiIF?"))
    return _as_safetensors(rng, safetensors.numpy.save({"x": array, "other": ARRAY}))


def npy(rng, path):
    header = np.lib.format.header_data_from_array_1_0(ARRAY)
    header["descr"] = rng.choice(["<f4"] * 9 + [">i4", "|O", "<U1", "|V4", "|V0", "<c8", "<M8[s]"])
    in_header = rng.random() < 0.6
    text = repr(damaged_value(rng, header) if in_header else header).encode() + b"\n"
    content = b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text + ARRAY.tobytes()
    return content if in_header else damaged_bytes(rng, content)


def npz(rng, path):
    np.save(good := io.BytesIO(), ARRAY)
    inside, methods = rng.random() < 0.4, [0, 8, 8, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
    with zipfile.ZipFile(file := io.BytesIO(), "w", rng.choice(methods)) as members:
        members.writestr("x.npy", npy(rng, path) if inside else good.getvalue())
    return file.getvalue() if inside else damaged_bytes(rng, file.getvalue())


def csv(rng, path):
    return _as_text(rng, rng.choice(TABLES))


def _library_table(write):
    """Damages the bytes of a file that pandas writes."""

    def sample(rng, path):
        write(pd.DataFrame(ARRAY.reshape(-1, 3), columns=[*"abc"]), file := io.BytesIO())
        return damaged_bytes(rng, file.getvalue())

    return sample


def workbook(rng, path):
    """One of its XML files is damaged, behind a checksum that fits."""
    pd.DataFrame(ARRAY.reshape(-1, 3), columns=[*"abc"]).to_excel(good := io.BytesIO())
    with zipfile.ZipFile(good) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        damaged = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(
                name, damaged_bytes(rng, old.read(name)) if name == damaged else old.read(name)
            )
    return file.getvalue()


def json_values(rng, path):
    if rng.random() < 0.5:
        return json.dumps(damaged_value(rng, rng.choice(VALUES))).encode()
    return _as_text(rng, json.dumps(rng.choice(VALUES)))


@functools.cache
def node_cases():
    """ONNX's own small models, which take seconds to make."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    return [case for case in cases if not case.name.endswith("_expanded")]


def _as_onnx(rng, model):
    if rng.random() < 0.15:
        return damaged_bytes(rng, model.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 4])):
        damage_message(rng, model, ("AttributeProto", "TensorProto"))
    return model.SerializeToString()


def onnx_graphs(rng, path):
    model = model_of(rng.choice(ONNX_GRAPHS))
    for tensor in model.graph.initializer[:1] if rng.random() < 0.3 else ():
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
        path.with_name("weights").write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, "weights", 0, len(tensor.raw_data))
        tensor.ClearField("raw_data")
    return _as_onnx(rng, model)


def onnx_nodes(rng, path):
    """All inputs but the first become initializers, so that shapes and axes are damaged too."""
    case = rng.choice(node_cases())
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info, value in list(zip(model.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if isinstance(value, (np.ndarray, np.generic)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
    return _as_onnx(rng, model)


SAMPLES = {  # by the name of the file
    "graph.pb": pb,
    "attributes.pb": attributes,
    "graph.pbtxt": pbtxt,
    "model.opg": opg,
    "graphs.onnx": onnx_graphs,
    "nodes.onnx": onnx_nodes,
    "feed.safetensors": tensors,
    "feed.npy": npy,
    "feed.npz": npz,
    "feed.csv": csv,
    "feed.json": json_values,
    "feed.jsonl": _library_table(lambda x, file: x.to_json(file, orient="records", lines=True)),
    "feed.csv.gz": _library_table(
        lambda x, file: x.to_csv(file, compression={"method": "gzip", "mtime": 0})
    ),
    "feed.parquet": _library_table(pd.DataFrame.to_parquet),
    "feed.xlsx": workbook,
}
SLOW_TO_START = {"attributes.pb": attribute_sites, "nodes.onnx": node_cases}
