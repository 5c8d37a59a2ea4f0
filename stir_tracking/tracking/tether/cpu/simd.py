"""A numba type for a vector of sixteen floats, with +, - and *. LLVM maps it to the processor's registers.

LLVM's vectorizer skips loops as short as a template's, which then run at a fifth of the speed. Arrays must be
contiguous. An index counts their elements, and is not checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INDICES = ir.VectorType(ir.IntType(32), LANE_COUNT)


class SimdVectorType(types.Type):
    pass


_vector_type = SimdVectorType("simd_vector")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: SimdVectorType) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    vector = ir.VectorType(context.get_data_type(array_type.dtype), LANE_COUNT)
    element = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(element, vector.as_pointer())


@intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        loaded = builder.load(_emit_pointer(context, builder, array, *arguments), align=1)
        if array.dtype == types.float32:
            return loaded
        return (builder.sitofp if array.dtype.signed else builder.uitofp)(loaded, _FLOATS)

    return _vector_type(array, types.intp), emit_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_pointer(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.intp, _vector_type), emit_code


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), arguments[0], _INDICES.element(0))
        return builder.shuffle_vector(first, first, _INDICES(None))

    return _vector_type(types.float32), emit_code


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        sums = arguments[0]
        for distance in (8, 4, 2, 1):
            permutation = _INDICES([lane ^ distance for lane in range(LANE_COUNT)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, permutation))
        return builder.extract_element(sums, _INDICES.element(0))

    return types.float32(_vector_type), emit_code


def _define_operator(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, first: Any, second: Any) -> Any:
        def emit_code(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["fast"])

        return _vector_type(_vector_type, _vector_type), emit_code

    @overload(operation)
    def select_overload(first, second):  # type: ignore[no-untyped-def]  # numba requires the lambda's signature
        return (lambda first, second: apply_instruction(first, second)) if first == second == _vector_type else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
