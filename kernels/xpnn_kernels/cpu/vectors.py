"""Vector instructions, as LLVM IR, for the intrinsics to build on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.records import SUM_RUN
from xpnn_kernels.cpu.target import host

I1, I8, I32, I64 = ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOAT64 = np.dtype(np.float64)


def scalar_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    known = builder.module.globals.get(name)
    return builder.call(known or ir.Function(builder.module, signature, name), args)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


class Vectors:
    """Emits operations on vectors with as many lanes as the host has for `dtype`.

    Addresses are integers. A mask is that of the first so many lanes, and None means all of them.
    With more `registers` a vector is that many times as long, so their instructions alternate.
    """

    def __init__(self, builder: ir.IRBuilder, dtype: np.dtype, registers: int = 1) -> None:
        self.builder, self.dtype = builder, dtype
        self.lanes = registers * host().lanes(dtype)
        self.bytes = self.lanes * dtype.itemsize

    def type(self, dtype: np.dtype | None = None) -> ir.VectorType:
        return ir.VectorType(scalar_type(self.dtype if dtype is None else dtype), self.lanes)

    def constant(self, value: float, dtype: np.dtype | None = None) -> ir.Constant:
        vector = self.type(dtype)
        number = int(value) if isinstance(vector.element, ir.IntType) else float(value)
        return ir.Constant(vector, [number] * self.lanes)

    def offset(self, address: ir.Value, count: ir.Value | int, stride: ir.Value | int) -> ir.Value:
        """address + count * stride"""
        count, stride = (I64(n) if isinstance(n, int) else n for n in (count, stride))
        return self.builder.add(address, self.builder.mul(count, stride))

    def opaque(self, address: ir.Value) -> ir.Value:
        """Worked out right here. LLVM would do it early, with no register to keep it in."""
        return self.builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [address], True)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        picks = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(first, second, picks)

    def splat(self, scalar: ir.Value) -> ir.Value:
        blank = ir.Constant(ir.VectorType(scalar.type, self.lanes), None)
        placed = self.builder.insert_element(blank, scalar, I32(0))
        return self.shuffle(placed, blank, [0] * self.lanes)

    def first(self, count: ir.Value) -> ir.Value:
        """The mask of the first `count` lanes."""
        limit = self.splat(self.builder.trunc(count, I32))
        return self.builder.icmp_signed("<", self.numbers, limit)

    @property
    def numbers(self) -> ir.Constant:
        return ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes)))

    def set_lanes(self, flags: ir.Value) -> ir.Value:
        """The numbers of the lanes that are set, at the front of a vector of int32."""
        builder, numbers = self.builder, self.numbers
        if host().has_mask_registers:
            name = f"llvm.experimental.vector.compress.{_suffix(numbers.type)}"
            return call(builder, name, numbers.type, numbers, flags, numbers.type(None))
        # With no instruction for it, the answer is looked up by the flags.
        if (table := builder.module.globals.get(name := f"set_lanes_{self.lanes}")) is None:
            bits = np.arange(2**self.lanes)[:, None] >> np.arange(self.lanes) & 1
            answers = bytearray(np.argsort(-bits, kind="stable").astype(np.uint8).tobytes())
            table = ir.GlobalVariable(builder.module, ir.ArrayType(I8, len(answers)), name)
            table.initializer, table.global_constant = table.value_type(answers), True
            table.linkage = "internal"
        index = builder.zext(builder.bitcast(flags, ir.IntType(self.lanes)), I64)
        place = self.offset(builder.ptrtoint(table, I64), index, self.lanes)
        return builder.zext(self.load(place, dtype=np.dtype(np.uint8)), numbers.type)

    def count(self, flags: ir.Value) -> ir.Value:
        builder = self.builder
        return builder.ctpop(builder.zext(builder.bitcast(flags, ir.IntType(self.lanes)), I64))

    def _pointer(self, address: ir.Value, pointee: ir.Type) -> ir.Value:
        return self.builder.inttoptr(address, pointee.as_pointer())

    def entry(self, table: ir.Value, index: ir.Value | int) -> ir.Value:
        """Read from a table of int64."""
        return self.builder.load(self._pointer(self.offset(table, index, 8), I64))

    def broadcast(self, address: ir.Value, dtype: np.dtype | None = None) -> ir.Value:
        pointer = self._pointer(address, self.type(dtype).element)
        return self.splat(self.builder.load(pointer, align=1))

    def load(
        self, address: ir.Value, mask: ir.Value | None = None, dtype: np.dtype | None = None
    ) -> ir.Value:
        """Lanes outside the mask are zero, and their memory is not touched."""
        vector = self.type(dtype)
        pointer = self._pointer(address, vector)
        if mask is None:
            return self.builder.load(pointer, align=1)
        name = f"llvm.masked.load.{_suffix(vector)}.p0"
        return call(self.builder, name, vector, pointer, I32(1), mask, ir.Constant(vector, None))

    def store(self, value: ir.Value, address: ir.Value, mask: ir.Value | None = None) -> None:
        pointer = self._pointer(address, value.type)
        if mask is None:
            self.builder.store(value, pointer, align=1)
        elif host().has_mask_registers:
            name = f"llvm.masked.store.{_suffix(value.type)}.p0"
            call(self.builder, name, ir.VoidType(), value, pointer, I32(1), mask)
        else:
            self._store_in_pieces(value, address, self.count(mask))

    def _store_in_pieces(self, value: ir.Value, address: ir.Value, count: ir.Value) -> None:
        """A piece for each bit of the count. AVX2's masked store takes AMD a dozen cycles."""
        builder, size = self.builder, value.type.element.get_abi_size(host().data_layout)
        with builder.if_else(builder.icmp_signed("==", count, I64(self.lanes))) as (whole, part):
            with whole:
                self.store(value, address)
            with part:
                while (half := value.type.count // 2) > 0:
                    low, high = (self.shuffle(value, value, range(i, i + half)) for i in (0, half))
                    taken = builder.and_(count, I64(half))
                    with builder.if_then(is_taken := builder.icmp_signed("!=", taken, I64(0))):
                        self.store(low, address)
                    value = builder.select(is_taken, high, low)
                    address = self.offset(address, taken, size)

    def prefetch(self, address: ir.Value, to_write: bool = False) -> None:
        """Start fetching a line. Any address is safe."""
        pointer, nearness = self._pointer(address, ir.IntType(8)), I32(3 if to_write else 2)
        call(
            self.builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            pointer,
            I32(to_write + 0),
            nearness,
            I32(1),
        )

    def store_first_lane(self, value: ir.Value, address: ir.Value) -> None:
        self.store(self.builder.extract_element(value, I32(0)), address)

    def intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        return call(self.builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)

    def multiply_add(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return self.intrinsic("fmuladd", a, b, total)

    def maximum(self, a: ir.Value, b: ir.Value, beaten: str = "<") -> ir.Value:
        """A NaN on either side comes through, as in NumPy, so that divergence is seen."""
        builder = self.builder
        best = builder.select(builder.fcmp_ordered(beaten, a, b), b, a)
        return builder.select(builder.fcmp_unordered("uno", b, b), b, best)

    def minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.maximum(a, b, beaten=">")

    def across_lanes(self, combine: Callable[..., ir.Value], value: ir.Value) -> ir.Value:
        """Combine all the lanes, leaving the result in each of them."""
        distance = self.lanes // 2
        while distance:
            partners = [lane ^ distance for lane in range(self.lanes)]
            value = combine(value, self.shuffle(value, value, partners))
            distance //= 2
        return value

    def convert(self, value: ir.Value, source: np.dtype, dtype: np.dtype) -> ir.Value:
        """From any real dtype to a floating-point one."""
        if source == dtype:
            return value
        if source.kind == "f":
            cast = self.builder.fpext if source.itemsize < dtype.itemsize else self.builder.fptrunc
        else:
            cast = self.builder.sitofp if source.kind == "i" else self.builder.uitofp
        return cast(value, self.type(dtype))

    def variable(self, value: ir.Value) -> ir.Value:
        """A slot that a loop can update. LLVM keeps it in a register."""
        builder = self.builder
        with builder.goto_entry_block():
            slot = builder.alloca(value.type)
        builder.store(value, slot)
        return slot

    @contextmanager
    def loop(self, stop: ir.Value, start: ir.Value | None = None) -> Iterator[ir.Value]:
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(stop.type)
        index.add_incoming(stop.type(0) if start is None else start, before)
        builder.cbranch(builder.icmp_signed("<", index, stop), body, after)
        builder.position_at_end(body)
        yield index
        index.add_incoming(builder.add(index, stop.type(1), flags=["nsw"]), builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    @contextmanager
    def tight_loop(self, count: ir.Value) -> Iterator[ir.Value]:
        """At least one turn, and never unrolled: a tile has no registers to spare for that."""
        builder = self.builder
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(I64)
        yield index
        following, end = builder.add(index, I64(1)), builder.append_basic_block()
        index.add_incoming(I64(0), before)
        index.add_incoming(following, builder.block)
        self._turn_again_if(builder.icmp_signed("!=", following, count), body, end)

    @contextmanager
    def each_bit(self, bits: ir.Value) -> Iterator[ir.Value]:
        """A turn for each set bit, from the lowest. Gives the bits that are left."""
        builder = self.builder
        before, body, end = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch(builder.icmp_signed("!=", bits, I64(0)), body, end)
        builder.position_at_end(body)
        left = builder.phi(I64)
        yield left
        rest = builder.and_(left, builder.sub(left, I64(1)))
        left.add_incoming(bits, before)
        left.add_incoming(rest, builder.block)
        self._turn_again_if(builder.icmp_signed("!=", rest, I64(0)), body, end)

    def _turn_again_if(self, condition: ir.Value, body: ir.Block, end: ir.Block) -> None:
        """End a loop that must not be unrolled."""
        builder = self.builder
        branch = builder.cbranch(condition, body, end)
        hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
        identity = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        identity.operands = (identity, hint)
        branch.set_metadata("llvm.loop", identity)
        builder.position_at_end(end)

    @contextmanager
    def summing_loop(self, count: ir.Value, sums: Sequence[ir.Value]) -> Iterator[ir.Value]:
        """A loop whose body adds to the variables `sums`, which are taken in runs of `SUM_RUN`."""
        builder, first = self.builder, self.variable(I64(0))
        pairs = [(latest, self.variable(self.constant(0, FLOAT64))) for latest in sums]

        def whole(latest: ir.Value, earlier: ir.Value) -> ir.Value:
            wide = self.convert(builder.load(latest), self.dtype, FLOAT64)
            return builder.fadd(builder.load(earlier), wide)

        run = builder.append_basic_block()
        builder.branch(run)
        builder.position_at_end(run)
        start = builder.load(first)
        limit = builder.add(start, I64(SUM_RUN))
        has_more = builder.icmp_signed("<", limit, count)
        with self.loop(builder.select(has_more, limit, count), start) as index:
            yield index
        with builder.if_then(has_more):
            for latest, earlier in pairs:
                builder.store(whole(latest, earlier), earlier)
                builder.store(self.constant(0), latest)
            builder.store(limit, first)
            builder.branch(run)
        with builder.if_then(builder.icmp_signed(">", count, I64(SUM_RUN))):
            for latest, earlier in pairs:
                builder.store(self.convert(whole(latest, earlier), FLOAT64, self.dtype), latest)

    def carry(
        self, run: ir.Value, totals: ir.Value, is_first: ir.Value, mask: ir.Value | None
    ) -> ir.Value:
        """Add the sum of a run to the float64s at `totals`. Returns them, rounded."""
        builder = self.builder
        total = self.variable(self.convert(run, self.dtype, FLOAT64))
        with builder.if_then(builder.not_(is_first)):
            earlier = self.load(totals, mask, FLOAT64)
            builder.store(builder.fadd(earlier, builder.load(total)), total)
        self.store(builder.load(total), totals, mask)
        return self.convert(builder.load(total), FLOAT64, self.dtype)

    def along_row(
        self, cols: ir.Value, body: Callable[[ir.Value, Any], None], sums: Sequence[ir.Value] = ()
    ) -> None:
        """Emit `body(col, mask)` for each whole vector of a row, then for the rest.

        `sums` are the variables to which it adds.
        """
        builder = self.builder
        count = builder.udiv(cols, I64(self.lanes))
        with self.summing_loop(count, sums) if sums else self.loop(count) as index:
            body(builder.mul(index, I64(self.lanes)), None)
        rest = builder.urem(cols, I64(self.lanes))
        with builder.if_then(builder.icmp_signed(">", rest, I64(0))):
            body(builder.sub(cols, rest), self.first(rest))

    def switch(self, value: ir.Value, cases: Sequence[int], body: Callable[[int], None]) -> None:
        """Emit `body(case)` for each case, and jump to the one that `value` names."""
        builder = self.builder
        end = builder.append_basic_block()
        table = builder.switch(value, end)
        for case in cases:
            block = builder.append_basic_block()
            table.add_case(I64(case), block)
            builder.position_at_end(block)
            body(case)
            builder.branch(end)
        builder.position_at_end(end)
