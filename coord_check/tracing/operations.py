"""One intercepted torch call: its name, its operands, and the kinds that calls fall into."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from torch import Tensor
from torch.autograd import Function

from ..._base.tensors import map_tensors


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONVOLUTIONS = names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
LAYERS = CONVOLUTIONS | {"linear"}
"""Called as (input, weight, bias)."""
BIASED_PRODUCTS = names("addmm baddbmm addmv")
"""Called as (bias, left, right)."""
PRODUCTS = BIASED_PRODUCTS | names("matmul mm bmm mv dot vecdot grouped_mm einsum tensordot inner")
EMBEDDINGS = names("embedding embedding_bag")
NORMS = names("layer_norm rms_norm batch_norm group_norm instance_norm")
RECURRENT = names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
VIEWS = names(
    "T bfloat16 chunk clone contiguous double expand expand_as flatten float getitem half "
    "index_select mT movedim narrow permute repeat repeat_interleave reshape reshape_as select "
    "split squeeze swapaxes t to transpose type type_as unbind unflatten unsqueeze view view_as "
    "conj imag real view_as_complex view_as_real"
)
"""They rearrange or convert their first argument, and read at most the shape of any other."""

_ALIASES = {"rmul": "mul", "multiply": "mul", "truediv": "div", "true_divide": "div"}
_ALIASES |= {"divide": "div", "radd": "add", "concat": "cat", "concatenate": "cat"}
_ALIASES |= {"linalg_matmul": "matmul", "linalg_vecdot": "vecdot"}
_ALIASES |= {"grouped_mm_fallback": "grouped_mm"}  # Transformers' operator for older devices.
_IN_PLACE = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div"}

_NO_VALUES = names(
    "base data_ptr device dim dtype grad is_contiguous is_nested ndim new numel requires_grad set "
    "shape size"
)
KERNEL = "kernel"
"""The name of a custom ``autograd.Function``, where that is taken as one operation."""


@lru_cache(maxsize=1024)
def _plain_name(name: str) -> tuple[str, bool]:
    if name in _IN_PLACE:
        return _IN_PLACE[name], True
    name = name.partition(".")[0]  # An operator's overload, as in `mm.default`.
    stripped = name.strip("_")
    return _ALIASES.get(stripped, stripped), name.endswith("_") and not name.endswith("__")


@lru_cache(maxsize=1024)
def _forward_names(kind: type[Function]) -> tuple[str, ...]:
    found = tuple(inspect.signature(kind.forward).parameters)
    takes_context = kind.setup_context is Function.setup_context
    return found[1:] if takes_context else found


class Operation:
    """A torch call. ``x *= 2``, ``2 * x`` and ``x.mul(2)`` are all ``mul``."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        self.name, self.in_place = _plain_name(name)
        self.in_place |= bool(kwargs.get("inplace"))
        self.tensors: list[Tensor] = []
        for value in (*args, *kwargs.values()):
            for item in value if type(value) in (tuple, list) else (value,):
                if isinstance(item, Tensor):
                    self.tensors.append(item)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)
        )

    def named_arguments(self) -> dict[str, Any]:
        """Those of a kernel or an operator. Of other functions, only the keywords."""
        return dict(zip(self._positional_names(), self.args, strict=False)) | self.kwargs

    def set_argument(self, name: str, value: Any) -> None:
        if name in self.kwargs:
            self.kwargs = self.kwargs | {name: value}
        else:
            at = self._positional_names().index(name)
            self.args = (*self.args[:at], value, *self.args[at + 1 :])

    def _positional_names(self) -> tuple[str, ...]:
        if self.name == KERNEL:
            return _forward_names(self.function.__self__)
        schema = getattr(getattr(self.function, "default", self.function), "_schema", None)
        return tuple(argument.name for argument in schema.arguments) if schema else ()

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def with_tensors(self, operands: Mapping[int, Tensor]) -> Operation:
        """The operation with other tensors at these positions among its own."""
        if not operands:
            return self
        positions = iter(range(len(self.tensors)))

        def swap(value: Any, is_nested: bool = False) -> Any:
            if type(value) in (tuple, list) and not is_nested:
                return type(value)(swap(item, True) for item in value)
            return operands.get(next(positions), value) if isinstance(value, Tensor) else value

        args = tuple(map(swap, self.args))
        other = Operation(self.function, args, {k: swap(v) for k, v in self.kwargs.items()})
        other.name, other.in_place = self.name, self.in_place
        return other

    def run_with(self, replace: Callable[[Tensor], Any], **options: Any) -> Any:
        kwargs = {key: value for key, value in self.kwargs.items() if key != "out"} | options
        return self.function(*map_tensors(replace, self.args), **map_tensors(replace, kwargs))


def reads_values(operation: Operation) -> bool:
    """Not so ``x.shape``, ``x.new_zeros(...)`` or ``empty_like(x)``."""
    name = operation.name
    return not (name in _NO_VALUES or name.startswith("new_") or name.endswith("_like"))


def is_loss(name: str) -> bool:
    return name.endswith("_loss") or "cross_entropy" in name or name in ("log_softmax", "kl_div")


def results(output: Any) -> list[Tensor]:
    """The floating-point or complex tensors that an operation returned."""
    values = output if isinstance(output, tuple | list) else (output,)
    return [value for value in values if isinstance(value, Tensor) and _is_inexact(value)]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
