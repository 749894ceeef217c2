"""Attributes that users of PyTorch, JAX and Paddle reach for, and what to write instead.

Each table maps some names to one remedy, in which `{name}` stands for the name.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NoReturn, TypeVar

from ..errors import NoAttributeError, suggest

C = TypeVar("C", bound=type)
Remedies = Mapping[str, str]

_PLACE = "the executor decides where a program runs, as in og.Executor(og.CUDAPlace(0))"
_RUN = "run the program with og.Executor().run(program, feed, fetch_list)"
_STEP = "call optimizer.minimize(loss) once; each Executor.run is then a whole training step"
_FILES = "use og.save(program, path) and og.load(path), or og.load_state(program, path)"
_TEST = "to evaluate, run program.clone(for_test=True)"
_SEED = "give the seed to the program, as og.Program(seed=0)"

VARIABLE = {
    "item numpy tolist data eval block_until_ready": (
        "it has a value only in a run, so fetch it with Executor.run; "
        "program.scope[name] reads and sets a parameter"
    ),
    "backward": f"{_STEP}. og.gradients(loss, inputs) gives gradients alone",
    "grad retain_grad register_hook": "og.gradients(loss, x) builds it, for a run to fetch",
    "requires_grad requires_grad_": (
        "og.gradients takes any float variable, and parameter.trainable = False freezes a weight"
    ),
    "detach": "write og.stop_gradient(x)",
    "to astype float double half long int bool": f'write og.cast(x, "float32"); {_PLACE}',
    "cuda cpu device": _PLACE,
    "size dim numel": "use x.shape and x.ndim",
    "view": "write og.reshape(x, shape)",
    "clone copy contiguous": "a variable never changes, so use it as it is",
    "at add_ copy_ fill_ zero_ mul_ set_value": (
        "nothing changes in place; use og.where or og.scatter, and og.assign for state"
    ),
    "values indices": "og.max and og.min give values alone, og.argmax and og.argmin indices",
    "abs all any argmax argmin chunk clamp clip exp expand flatten gather log log_softmax "
    "masked_fill matmul max mean min norm permute pow relu reshape sigmoid softmax split sqrt "
    "squeeze std sum tanh transpose unsqueeze var": "ops are functions, so write og.{name}(x, ...)",
}

PROGRAM = {
    "run predict forward __call__": _RUN,
    "__enter__": "write `with og.program_guard(program):`",
    "eval": _TEST,
    "train fit": "use og.Trainer(program).fit(data)",
    "save load": _FILES,
    "state_dict": f"og.to_state_dict(program) gives its weights by name; for files, {_FILES}",
    "load_state_dict set_state_dict": f"call program.scope.update(arrays); for files, {_FILES}",
    "all_parameters named_parameters list_vars": "use program.parameters() and program.var(name)",
    "random_seed": _SEED,
    "to cuda": _PLACE,
}

LAYER = {
    "to cuda cpu": _PLACE,
    "half float double bfloat16": "give each layer a dtype=, or use og.amp(program)",
    "zero_grad clear_gradients": _STEP,
    "register_buffer": "assign og.create_global_var(shape, value) to an attribute",
    "register_parameter create_parameter": "assign og.create_parameter(shape) to an attribute",
    "apply": "loop over its modules(); weight_initializer= chooses a layer's first values",
    "fit": "use og.Trainer(program).fit(data)",
    "predict": _RUN,
}

OPTIMIZER = {
    "step zero_grad clear_grad update": _STEP,
    "state_dict load_state_dict": f"its state is part of the program; {_FILES}",
    "param_groups set_lr": "give it a schedule, or an input that you feed, as its learning rate",
}

BLOCK = {"var all_parameters": "use program.var(name) and program.parameters()"}
SCOPE = {"items values get var find_var": "use scope[name], or dict(scope) for copies of all"}
SCHEDULE = {"step": "give it to an optimizer as its learning rate; each update then advances it"}
TRAINER = {"train": "use fit(data)"}

PACKAGE = {
    "tensor to_tensor as_tensor from_numpy array asarray": (
        "og.data declares an input, og.constant holds an array, and og.create_parameter a weight"
    ),
    "Tensor Array": "a tensor is an og.Variable, which og.data and the ops make",
    "no_grad inference_mode": f"{_TEST}; og.stop_gradient(x) cuts a gradient",
    "grad value_and_grad autograd": "use og.gradients(targets, inputs)",
    "jacfwd jacrev": "use og.jacobian(target, input)",
    "vjp": "use og.gradients(targets, inputs, target_gradients)",
    "checkpoint remat": "use og.recompute(fn, *args); og.save writes a model",
    "jit compile to_static": (
        "og.Executor compiles every program, and og.function and og.from_torch make one"
    ),
    "optim": "use og.optimizer",
    "onnx": "use og.from_onnx and og.to_onnx",
    "utils io": "og.Trainer(program).fit(data) cuts arrays into batches, or takes any iterable",
    "static fluid functional random special": "look in og itself, as for og.Program and og.relu",
    "manual_seed seed": _SEED,
    "device cuda": _PLACE,
    "enable_static default_startup_program": "leave it out: initializers run at first use",
    "global_scope": "each program has its own, program.scope",
    "expand_dims": "use og.unsqueeze",
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64": (
        'a dtype is a string, "{name}"'
    ),
}

LAYERS = {
    "functional": "those functions are in og itself, as og.relu is",
    "Parameter": "use og.create_parameter(shape, initializer=array)",
    "Layer": "use og.nn.Module",
    "init": "use og.initializer",
    "DataParallel DistributedDataParallel": "run og.Trainer under mpiexec",
}

UTILITIES = {
    "clip_grad_norm_ clip_grad_value_": "an optimizer takes clip_grad_norm= and clip_grad_value=",
    "parametrizations": "use og.nn.weight_norm, which loads files with either set of names",
}

OPTIMIZERS = {
    "Momentum": "use SGD(lr, momentum=0.9)",
    "swa_utils AveragedModel": "use og.optimizer.ExponentialMovingAverage",
    "lr lr_scheduler": "the schedules are in og.optimizer itself, as og.optimizer.StepLR is",
}

LINEAR_ALGEBRA = {
    "norm vector_norm matmul diagonal trace tensordot outer": "look in og itself, as for og.norm",
    "eig eigvals eigvalsh": "og.linalg.eigh takes a symmetric matrix; there are no complex numbers",
    "svdvals": "use og.linalg.svd(A).S",
    "expm": "use og.linalg.matrix_exp",
    "cho_solve": "use og.linalg.cholesky_solve",
}
DISTRIBUTED = {
    "init_process_group init_parallel_env destroy_process_group": (
        "leave it out, and start the script with mpiexec"
    ),
    "barrier": "every run of a collective waits for all ranks",
}


def _by_name(remedies: Remedies) -> dict[str, str]:
    return {
        name: how.format(name=name) for names, how in remedies.items() for name in names.split()
    }


class _Missing:
    """Explains a read. A `__getattr__` would do, but slows every other attribute of its class."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __get__(self, *_: object) -> NoReturn:
        raise NoAttributeError(self.message)


class _Refused(_Missing):
    """Explains a write too, which would otherwise be without effect."""

    def __set__(self, *_: object) -> NoReturn:
        raise NoAttributeError(self.message)


def explains(what: str, remedies: Remedies, settable: bool = False) -> Callable[[C], C]:
    """Class decorator: refuse each name with its remedy. If `settable`, it may be given a value."""

    def decorate(cls: C) -> C:
        for name, remedy in _by_name(remedies).items():
            kind = _Missing if settable else _Refused
            setattr(cls, name, kind(f"{what} has no attribute {name!r}; {remedy}"))
        return cls

    return decorate


def explain_module(module: ModuleType, what: str, remedies: Remedies) -> None:
    """Refuse a name that `module` lacks with its remedy, or with the names that are like it."""

    def missing(name: str) -> NoReturn:
        remedy = _by_name(remedies).get(name)
        hint = f"; {remedy}" if remedy else "" if name[:1] == "_" else suggest(name, dir(module))
        raise NoAttributeError(f"{what} has no attribute {name!r}{hint}")

    vars(module)["__getattr__"] = missing
