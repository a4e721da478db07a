"""Tiny models whose answers are known, and a site that scores with them."""

import hashlib
import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gateway.bundles import keys
from gateway.bundles.format import Bundle, Manifest, TestRow
from gateway.bundles.make import make_bundle
from gateway.scoring.model import Model


def site(updates="", model="", pipeline='alarm = { key = "k", when = "y > 100" }', top=""):
    """`y` is `x` times the model's factor."""
    return f"""
{top}
[streams.s]
topic = "in"
fields = {{ k = "text", x = "float", other = "float" }}
[models.m]
path = "m.bundle"
{model}
[models.m.updates]
{updates}
[pipelines.p]
sql = "SELECT k, x, other FROM s"
model = "m"
{pipeline}
"""


def _onnx(nodes, width=1, gives=1, kind=TensorProto.FLOAT, **constants):
    ports = [[helper.make_tensor_value_info(name, kind, [None, w])] for name, w in (("X", width), ("Y", gives))]
    values = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", *ports, values)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def times(factor, width=1):
    return _onnx([helper.make_node("MatMul", ["X", "W"], ["Y"])], width, W=np.full((width, 1), factor, np.float32))


def in_double_precision():
    return _onnx([helper.make_node("Identity", ["X"], ["Y"])], kind=TensorProto.DOUBLE)


def with_a_second_output(operator):
    """It gives `x`, and what the operator makes of it."""
    nodes = [helper.make_node(operator, ["X"], ["Z"]), helper.make_node("Concat", ["X", "Z"], ["Y"], axis=1)]
    return _onnx(nodes, gives=2)


def failing_from_10():
    """It gives `x` for whole numbers from 0 to 9, and fails on larger ones."""
    nodes = [
        helper.make_node("Cast", ["X"], ["place"], to=TensorProto.INT64),
        helper.make_node("Gather", ["table", "place"], ["Y"]),
    ]
    return _onnx(nodes, table=np.arange(10, dtype=np.float32))


def looping(always=0):
    """It gives `x`, after going round a loop `always` times, and then once for each unit of the largest `x`."""
    truth, number = (
        lambda name, kind=kind: helper.make_tensor_value_info(name, kind, None)
        for kind in (TensorProto.BOOL, TensorProto.FLOAT)
    )
    inner = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in ("go", "v")]
    turn = helper.make_tensor_value_info("turn", TensorProto.INT64, [])
    go = helper.make_tensor_value_info("go", TensorProto.BOOL, [])
    body = helper.make_graph(inner, "body", [turn, go, number("v")], [truth("go_out"), number("v_out")])
    nodes = [
        helper.make_node("ReduceMax", ["X"], ["largest"], keepdims=0),
        helper.make_node("Cast", ["largest"], ["whole"], to=TensorProto.INT64),
        helper.make_node("Add", ["whole", "always"], ["turns"]),
        helper.make_node("Loop", ["turns", "yes", "X"], ["Y"], body=body),
    ]
    return _onnx(nodes, always=np.int64(always), yes=True)


def greedy(floats):
    """It gives `x`, after filling so much memory."""
    nodes = [
        helper.make_node("Shape", ["X"], ["shape"]),
        helper.make_node("Mul", ["shape", "size"], ["large"]),
        helper.make_node("ConstantOfShape", ["large"], ["zeros"]),
        helper.make_node("ReduceSum", ["zeros"], ["zero"]),
        helper.make_node("Add", ["X", "zero"], ["Y"]),
    ]
    return _onnx(nodes, size=np.array([1, floats]))


def bundle(onnx, version, name="m", inputs=("x",), outputs=("y",), rows=None, **options):
    columns = rows or {each: [float(n) for n in range(10)] for each in inputs}
    return make_bundle(name, version, onnx, Model(onnx, list(inputs), list(outputs)), columns, **options)


def untried(onnx, version, x=1.0, y=1.0):
    """Made without running the model."""
    digest, tests = hashlib.sha256(onnx).hexdigest(), [TestRow({"x": x}, {"y": y})]
    manifest = Manifest(name="m", version=version, sha256=digest, inputs=["x"], outputs={"y": "Y"}, tests=tests)
    return Bundle.of(manifest, onnx)


def launched(gateway, first=None):
    (gateway.folder / "m.bundle").write_bytes((first or bundle(times(1), 1)).to_bytes())
    return gateway.start()


def signed(gateway, made):
    return keys.signed(made, keys.own_key_file(gateway.data_dir)).to_bytes()


def push(gateway, made, query=""):
    """Gives the status, or the error."""
    answer = json.loads(
        gateway.request(f"/v1/models/m{query}", made if isinstance(made, bytes) else signed(gateway, made))[1]
    )
    return answer.get("error", answer)


def act(gateway, action, **body):
    answer = json.loads(gateway.request(f"/v1/models/m/{action}", body)[1])
    return answer.get("error", answer)


def state(gateway):
    return json.loads(gateway.request("/v1/models")[1])[0]


def scores(gateway, *values, k="a"):
    status, answers = gateway.post("s", [{"k": k, "x": x} for x in values])
    assert status == 200
    return [answer.get("error") or answer["p"][0]["y"] for answer in answers]


def alarms(gateway, name):
    return gateway.sql(f"SELECT key, cleared_at NOT NULL FROM alarms WHERE name = '{name}'")
