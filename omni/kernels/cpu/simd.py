"""Vectors and raw pointers for numba. They are generic LLVM, which lowers them to whatever the host has."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Pointer = Any  # a numba CPointer: it can be indexed, and `+` moves it by elements

_FLAGS = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))
IS_X86 = binding.get_process_triple().startswith("x86")
LANES = 16 if "avx512bw" in FEATURES else 8
HAS_HALVES = "f16c" in FEATURES or not IS_X86  # conversions to and from float16
# Two vectors a row, two of weights and one broadcast must fit the registers. Only x86 without AVX has too few for six.
TILE_ROWS = 2 if IS_X86 and "avx" not in FEATURES else 6

LOG2_E = math.log2(math.e)

INT32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(INT32, LANES)
BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)

# A function that kernels call. Division must not raise, because a kernel has nowhere to raise to.
routine = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _VectorType(types.Type):
    """LANES float32 values, with + - * /."""


_vector = _VectorType("vector")
_floats = types.CPointer(types.float32)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)` into a function that numba code can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result is None else result

        def resolve(typing_context: Any, *arguments: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(signature.args)), generate

        return intrinsic(resolve)

    return define


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_load(builder: Any, pointer: Any, vector_type: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=4, typ=vector_type)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_offset(builder: Any, pointer: Any, num_bytes: Any) -> Any:
    count = cgutils.intp_t(num_bytes) if isinstance(num_bytes, int) else num_bytes
    return builder.bitcast(builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [count]), pointer.type)


def emit_opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer, through empty assembly. LLVM's rewriting of these addresses makes a loop spill registers."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def emit_prefetch(builder: Any, pointer: Any, to_write: bool = False) -> None:
    into_l1 = INT32(int(to_write)), INT32(3), INT32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), *into_l1)


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def emit_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    """Gives `right` if either is NaN, as the x86 instruction does."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    distance = LANES
    while distance := distance // 2:
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
    return value


def _emit_exp2(builder: Any, power: Any) -> Any:
    """2 ** power within 2e-7: exactly 1 at 0, exactly 0 below -126.5, infinite above 127.5, and NaN for NaN."""
    power = _emit_maximum(builder, FLOATS(-127.0), power)
    power = builder.select(builder.fcmp_ordered("<", FLOATS(128.0), power), FLOATS(128.0), power)
    # Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    rounder = FLOATS(1.5 * 2**23 + 127)
    rounded = builder.fadd(power, rounder)
    fraction = builder.fsub(power, builder.fsub(rounded, rounder))
    *lower_terms, series = (FLOATS(math.log(2) ** degree / math.factorial(degree)) for degree in range(7))
    for term in reversed(lower_terms):
        series = emit_multiply_add(builder, series, fraction, term)
    return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(rounded, WORDS), WORDS(23)), FLOATS))


load = instruction(_vector(_floats))(emit_load)
store = instruction(types.void(_floats, _vector))(emit_store)
prefetch_to_write = instruction(types.void(_floats))(lambda builder, pointer: emit_prefetch(builder, pointer, True))
splat = instruction(_vector(types.float32))(emit_splat)
maximum = instruction(_vector(_vector, _vector))(_emit_maximum)
multiply_add = instruction(_vector(_vector, _vector, _vector))(emit_multiply_add)
sqrt = instruction(_vector(_vector))(lambda builder, value: emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, value))
magnitude = instruction(_vector(_vector))(
    lambda builder, value: emit_call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, value)
)
exp2 = instruction(_vector(_vector))(_emit_exp2)


@instruction(_vector(_vector))
def lane_sum(builder: Any, value: Any) -> Any:
    """The sum of the lanes, in every lane."""
    return _emit_fold(builder, value, builder.fadd)


@instruction(types.float32(_vector))
def first_lane(builder: Any, value: Any) -> Any:
    return builder.extract_element(value, INT32(0))


@instruction(_vector(types.int32, _vector, _vector))
def splice(builder: Any, count: Any, left: Any, right: Any) -> Any:
    """The first `count` lanes of `left`, then the rest of `right`. The count may lie outside the vector."""
    return builder.select(builder.icmp_signed("<", WORDS(list(range(LANES))), emit_splat(builder, count)), left, right)


@instruction(_vector(_vector, _vector, _vector, _vector))
def where_below(builder: Any, value: Any, bound: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes where `value < bound`."""
    return builder.select(builder.fcmp_ordered("<", value, bound), chosen, otherwise)


@instruction(_vector(_vector))
def lane_max(builder: Any, value: Any) -> Any:
    """The largest lane, in every lane."""
    return _emit_fold(builder, value, lambda left, right: _emit_maximum(builder, left, right))


@instruction(types.void(_floats, _vector, types.int64))
def store_first(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    """Store at most `count` lanes."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(builder, pointer, value)
        with part, cgutils.for_range(builder, count) as lane:
            builder.store(builder.extract_element(value, lane.index), builder.gep(pointer, [lane.index]))


@intrinsic
def is_given(typing_context: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda context, builder, _, values: cgutils.is_not_null(builder, values[0])


@instruction(_floats(types.int64))
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


def stack_floats(count: int) -> Any:
    """Make a function that gives its caller `count` floats of stack."""

    @instruction(_floats())
    def allocate(builder: Any) -> Any:
        floats = cgutils.alloca_once(builder, ir.FloatType(), size=count)
        floats.align = 64
        return floats

    return allocate


def stack_ints(count: int) -> Any:
    """The same for int64."""
    signature = types.CPointer(types.int64)()
    return instruction(signature)(lambda builder: cgutils.alloca_once(builder, ir.IntType(64), size=count))


def _define_operator(operation: Any, left_type: Any, right_type: Any, emit: Callable[..., Any]) -> None:
    @type_callable(operation)
    def infer(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, left_type) and isinstance(right, right_type) else None

    lower_builtin(operation, left_type, right_type)(lambda context, builder, _, values: emit(builder, *values))


_define_operator(operator.add, types.CPointer, types.Integer, lambda builder, base, count: builder.gep(base, [count]))
_define_operator(operator.add, _VectorType, _VectorType, ir.IRBuilder.fadd)
_define_operator(operator.sub, _VectorType, _VectorType, ir.IRBuilder.fsub)
_define_operator(operator.mul, _VectorType, _VectorType, ir.IRBuilder.fmul)
_define_operator(operator.truediv, _VectorType, _VectorType, ir.IRBuilder.fdiv)
