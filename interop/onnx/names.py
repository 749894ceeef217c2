"""Our names and ONNX's for what means the same in both, for the importer and the exporter."""

from ...ops.tensor.indexed import Mode

_NAMESAKES = ("abs", "floor", "ceil", "round", "sqrt", "exp", "sin", "cos")
UNARY = {"negative": "Neg", **{name: name.title() for name in _NAMESAKES}}
BINARY = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "maximum": "Max", "minimum": "Min"}
COMPARISONS = {
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}
PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
SCATTER_MODES: dict[Mode, str] = {
    "replace": "none",
    "add": "add",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
}
