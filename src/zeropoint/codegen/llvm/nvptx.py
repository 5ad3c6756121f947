"""From a GPU kernel to PTX, which NVIDIA's driver compiles for the card at hand."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir

from zeropoint.lang import Operand, Pointer, Value, f32, flatten, i32, u8, u32
from zeropoint.lang.gpu import WIDEST, GpuBuilder, GpuFunction, byte_selector, is_byte_dot
from zeropoint.lang.types import DType
from zeropoint.target.gpu import GpuTarget

from .core import VOID, LlvmBuilder, llvm_type

#: The name of every kernel in its own module.
ENTRY = "zeropoint_kernel"

_TRIPLE = "nvptx64-nvidia-cuda"
_GLOBAL, _SHARED = ir.PointerType(addrspace=1), ir.PointerType(addrspace=3)
_WORD = llvm_type(i32)
#: The compute capabilities that add something we use. Later cards run the code of earlier ones.
_CAPABILITIES = _BASELINE, _DOT, _PACK, _TILES, OVERLAPPING_LAUNCHES = 50, 61, 72, 80, 90


def _letter(dtype: DType) -> str:
    return "s" if dtype.kind == "i" else "u"


class NvptxBuilder(GpuBuilder, LlvmBuilder):
    """Registers hold 32 bits, so narrow lanes move as whole words wherever they can."""

    def __init__(self, definition: Any, target: GpuTarget, function: GpuFunction) -> None:
        GpuBuilder.__init__(self, target, function)
        LlvmBuilder.__init__(self, definition)
        #: Results of `round`, which leave room to add a zero point.
        self._rounded: set[Value] = set()

    def _instruction(self, text: str, *operands: Value) -> Value:
        """One PTX instruction that LLVM has no intrinsic for, from words to a word."""
        places = ", ".join(f"${i}" for i in range(len(operands) + 1))
        signature = ir.FunctionType(_WORD, [_WORD] * len(operands))
        handles = [operand.handle for operand in operands]
        call = self.ir.asm(
            signature, f"{text} {places};", "=r" + ",r" * len(operands), handles, False
        )
        return Value(self, call, i32)

    def await_inputs(self) -> None:
        if self.target.capability >= OVERLAPPING_LAUNCHES:
            self.invoke("llvm.nvvm.griddepcontrol.wait", VOID)

    def thread(self) -> Value:
        return self.intrinsic("llvm.nvvm.read.ptx.sreg.tid.x", u32, 1).cast(self.index)

    def group(self) -> Value:
        return self.intrinsic("llvm.nvvm.read.ptx.sreg.ctaid.x", u32, 1).cast(self.index)

    def barrier(self) -> None:
        self.invoke("llvm.nvvm.barrier.cta.sync.aligned.all", VOID, self.constant(0, i32).handle)

    def reserve(self, nbytes: int) -> Any:
        module, kind = self.function.module, ir.ArrayType(llvm_type(u8), nbytes)
        array = ir.GlobalVariable(module, kind, module.get_unique_name("shared"), addrspace=3)
        array.linkage, array.align, array.type = "internal", WIDEST, _SHARED
        return array

    def displace(self, pointer: Pointer, offset: Value) -> Any:
        element = ir.IntType(8 * pointer.dtype.itemsize)
        return self.ir.gep(pointer.handle.raw, [offset.handle], source_etype=element)

    def low_bits(self, pointer: Pointer) -> Value:
        address = self.ir.ptrtoint(pointer.handle.raw, llvm_type(self.index))
        return Value(self, address, self.index) & 3

    def read(self, pointer: Pointer, lanes: int) -> Value:
        nbytes = lanes * pointer.dtype.itemsize
        unit, count = (u32, nbytes // 4) if nbytes >= 4 else (pointer.dtype, lanes)
        loaded = self.ir.load(pointer.handle.raw, align=nbytes, typ=llvm_type(unit, count))
        if pointer.constant:
            loaded.set_metadata("invariant.load", self._empty)
        return Value(self, loaded, unit, count).view(pointer.dtype)

    def write(self, pointer: Pointer, value: Value) -> None:
        nbytes = value.lanes * value.dtype.itemsize
        carried = value.view(u32) if nbytes >= 4 else value
        self.ir.store(carried.handle, pointer.handle.raw, align=nbytes)

    def shuffle(self, value: Value, lanes: Sequence[int]) -> Value:
        width = 4 // value.dtype.itemsize
        if value.dtype.kind != "b" and width > 1 and value.lanes % width == 0:
            words = [lane // width for lane in lanes[::width]]
            if list(lanes) == [word * width + i for word in words for i in range(width)]:
                return value.view(u32).shuffle(words).view(value.dtype)
            if width == 4 and len(lanes) % 4 == 0:
                quads = (lanes[i : i + 4] for i in range(0, len(lanes), 4))
                return self.concat([self._word_of(value, quad) for quad in quads]).view(value.dtype)
        return super().shuffle(value, lanes)

    def _word_of(self, value: Value, lanes: Sequence[int]) -> Value:
        """Four of the value's bytes, in one permutation for each further word that they lie in."""
        first, *others = dict.fromkeys(lane // 4 for lane in lanes)
        words = value.view(u32)
        result, picks = words[first], [lane % 4 for lane in lanes]
        for word in others or [first]:
            pairs = zip(lanes, picks, strict=True)
            chosen = [4 + lane % 4 if lane // 4 == word else pick for lane, pick in pairs]
            result, picks = self.permute(result, words[word], chosen), [0, 1, 2, 3]
        return result

    def concat(self, values: Sequence[Value]) -> Value:
        dtype = values[0].dtype
        narrow = dtype.kind != "b" and dtype.itemsize < 4
        if narrow and all(value.lanes * dtype.itemsize % 4 == 0 for value in values):
            return super().concat([value.view(u32) for value in values]).view(dtype)
        return super().concat(values)

    def permute(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        selector = self.constant(byte_selector(lanes), u32)
        return self.intrinsic("llvm.nvvm.prmt", u32, 1, a.view(u32), b.view(u32), selector).view(
            a.dtype
        )

    def operate(self, op: str, a: Value, b: Value) -> Value:
        if op not in ("min", "max") or a.dtype.itemsize != 1 or a.lanes % 4:
            return super().operate(op, a, b)
        # The high byte decides a 16-bit comparison, and those come two to an instruction.
        halves, words = np.dtype(f"{a.dtype.kind}2"), []
        for x, y in zip(a.view(u32).split(1), b.view(u32).split(1), strict=True):
            even, odd = (
                self.binary(op, (x << shift).view(halves), (y << shift).view(halves))
                for shift in (8, 0)
            )
            words.append(self.permute(even.view(u32), odd.view(u32), [1, 5, 3, 7]))
        return self.concat(words).view(a.dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        if dtype == f32 and value.dtype.kind in "iu" and value.dtype.itemsize == 1:
            # Conversions from narrow integers take the slow unit; this costs one addition.
            return (value.cast(i32) + 0x4B400000).view(f32) - 1.5 * 2**23
        return super().cast(value, dtype)

    def clamp(self, value: Value, lowest: Operand, highest: Operand) -> Value:
        # Against bounds that are neither zero nor NaN, IEEE's minimum and maximum are ours.
        if value.dtype == f32 and all(
            isinstance(b, float) and abs(b) > 0 for b in (lowest, highest)
        ):
            for name, bound in (("llvm.maxnum", lowest), ("llvm.minnum", highest)):
                value = self.overloaded(name, *self._match(value, bound))
            return value
        return super().clamp(value, lowest, highest)

    def round(self, value: Value) -> Value:
        lanes = [self.intrinsic("llvm.nvvm.f2i.rn", i32, 1, lane) for lane in value.split(1)]
        result = self.concat(lanes)
        self._rounded.add(result)
        return result

    def narrow(self, value: Value, dtype: DType, offset: Value | int = 0) -> Value:
        if self.target.capability < _PACK or value.dtype != i32 or dtype.itemsize != 1:
            return super().narrow(value, dtype, offset)
        if value not in self._rounded:
            value = self.clamp(value, -(2**30), 2**30)
        lanes = (value + offset).repeat(-(-value.lanes // 4) * 4).split(1)
        pack, zero = f"cvt.pack.sat.{_letter(dtype)}8.s32.b32", self.constant(0, i32)
        words = [
            self._instruction(pack, b, a, self._instruction(pack, d, c, zero))
            for a, b, c, d in zip(*(lanes[i::4] for i in range(4)), strict=True)
        ]
        return self.concat(words).view(dtype)[: value.lanes]

    def round_to_codes(self, steps: Value, dtype: DType, offset: Value | int) -> Value:
        if self.target.capability >= _TILES and isinstance(offset, int) and offset == 0:
            return self.narrow(self.round(steps), dtype)  # These become one instruction.
        return super().round_to_codes(steps, dtype, offset)

    def dot(self, total: Value, a: Value, b: Value) -> Value:
        if self.target.capability < _DOT or not is_byte_dot(total, a, b):
            return super().dot(total, a, b)
        name = f"llvm.nvvm.idp4a.{_letter(a.dtype)}.{_letter(b.dtype)}"
        sums, left, right = total.split(1), a.view(u32).split(1), b.view(u32).split(1)
        for i, pair in enumerate(zip(left, right, strict=True)):
            lane = i * total.lanes // len(left)
            sums[lane] = self.intrinsic(name, i32, 1, *pair, sums[lane])
        return self.concat(sums)

    def dot_tiles(self, total: Value, a: Value, b: Value) -> Value:
        types = dict.fromkeys(f"{_letter(value.dtype)}8" for value in (a, b))
        words = [word.handle for v in (a.view(u32), b.view(u32), total) for word in v.split(1)]
        result = self.invoke(
            f"llvm.nvvm.mma.m16n8k{4 * b.lanes}.row.col.{'.'.join(types)}",
            ir.LiteralStructType([_WORD] * 4),
            *words,
        )
        return self.concat([Value(self, self.ir.extract_value(result, i), i32) for i in range(4)])


@functools.cache
def _machine(capability: int) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    level = max(known for known in _CAPABILITIES if known <= max(capability, _BASELINE))
    return binding.Target.from_triple(_TRIPLE).create_target_machine(
        cpu=f"sm_{level}", features="+ptx80" if level >= 90 else "+ptx71", opt=2
    )


def compile_to_ptx(function: GpuFunction, target: GpuTarget) -> str:
    """A module with the kernel `ENTRY`, which has one parameter for each argument."""
    machine = _machine(target.capability)
    module = ir.Module()
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    types = [
        llvm_type(argument.dtype) if isinstance(argument, Value) else _GLOBAL
        for argument in flatten(function.kernel)[1]
    ]
    definition = ir.Function(module, ir.FunctionType(VOID, types), ENTRY)
    definition.calling_convention = "ptx_kernel"
    # llvmlite accepts only the attributes that it knows, and no string ones.
    set.add(definition.attributes, f'"nvvm.reqntid"="{function.threads}"')
    k = NvptxBuilder(definition, target, function)
    if target.capability >= OVERLAPPING_LAUNCHES:
        k.invoke("llvm.nvvm.griddepcontrol.launch.dependents", VOID)
    parameters = iter(definition.args)
    function.emit(k, lambda _: next(parameters))
    k.ir.ret_void()

    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(
        parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return str(machine.emit_assembly(parsed))
