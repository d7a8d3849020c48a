"""The GEMV kernel, for M <= 16: weights go from global memory through registers to `mma.sync`, in one launch.

A block owns `block_n` rows of the weight, and its warps split K: warp `w` takes steps `w`, `w + num_warps` and so on,
of `block_k` columns each. Each warp stages its columns of x in shared memory, where `ldmatrix` reads them in fragment
order. The warps' partial sums are added in a fixed order, also through shared memory.

Every tensor in the main loop has one element per thread and derives from `%tid.x` through elementwise ops alone, so
Triton has no layout to choose. The epilogue reads shared memory by address, and may have any layout.

Reordering the generated statements can make ptxas spill registers. Check any edit with `bench.machine_code`.
"""

import itertools
from collections.abc import Iterator

import torch

from ...formats.spec import ceil_div
from . import ptx
from .config import GemmConfig, GemmProblem
from .decoding import PackedHalfDecoder, WeightReader
from .layout import CHUNK_WORDS, STRIP_ROWS
from .runtime import get_triton_type

_WARP_SIZE = 32
_MMA_ROWS = 8  # rows of x in one `mma.sync`
_VECTOR_COLUMNS = 8  # columns of x in one 16-byte load
_PREFETCHED_BYTES = 32 << 10  # per block; all resident blocks together must fit in the L2 cache


def emit_gemv(problem: GemmProblem, config: GemmConfig) -> list[str]:
    """Defines `accumulator0`, and `accumulator1` if gated, as float32 [block_m, block_n]."""
    return list(_GemvEmitter(problem, config).emit_body())


def _name_registers(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]


class _GemvEmitter:
    def __init__(self, problem: GemmProblem, config: GemmConfig) -> None:
        self.problem, self.config, spec = problem, config, problem.spec
        self.decoder = PackedHalfDecoder(spec.format, problem.dtype)
        self.readers = [WeightReader(spec, self.decoder, config, index) for index in range(1 + problem.is_gated)]
        self.strips = range(len(self.readers) * config.block_n // STRIP_ROWS)  # if gated, the gate's strips come first
        self.m_tiles = range(ceil_div(config.block_m, _MMA_ROWS))
        self.step_count = spec.padded_column_count // config.block_k
        # The first row of x in each of the warp's 16-byte loads.
        self.x_rows = range(0, config.block_m, _WARP_SIZE * _VECTOR_COLUMNS // config.block_k)
        # By inner tensor, the bytes that one step reads for one strip.
        scale_bytes = config.block_k // spec.group_size * STRIP_ROWS * spec.scale_dtype.itemsize
        self.step_bytes = {"codes": STRIP_ROWS * config.block_k * spec.format.bits // 8}
        self.step_bytes |= dict.fromkeys(self.readers[0].group_tensor_names, scale_bytes)

    def emit_body(self) -> Iterator[str]:
        problem, config = self.problem, self.config
        stage_count = min(config.num_stages, ceil_div(self.step_count, config.num_warps))
        steps_per_iteration = config.num_warps * stage_count
        iteration_count = ceil_div(self.step_count, steps_per_iteration)
        yield from self._emit_addresses()
        if problem.gpu.has_dependent_launch:
            yield from self._emit_prefetch()
        if not problem.is_grouped:  # a grouped GEMM has waited before loading its offsets
            yield from ptx.emit_dependency_wait(problem.gpu)
        for stage in range(stage_count):
            yield from self._emit_weight_loads(stage, stage, is_first=True)
        yield from self._emit_x_loads(0)
        yield from self._emit_norm_factor()
        for index, reader in enumerate(self.readers):
            if row_scales := reader.emit_row_scales():
                yield f"row_scales{index} = {row_scales}[None, :]"
        yield f"for _ in range({iteration_count}):"
        for stage in range(stage_count):
            lines = [*self._emit_x_stores()]
            if iteration_count > 1 or stage + 1 < stage_count:
                lines += self._emit_x_loads(stage + 1)
            lines += self._emit_step(stage)
            if iteration_count > 1:
                lines += self._emit_weight_loads(stage, stage + stage_count, is_first=False)
            yield from (f"    {line}" for line in lines)
        yield f"    step += {steps_per_iteration}"
        yield f"    x_address += {steps_per_iteration * config.block_k * 2}"
        yield from self._emit_reduction()

    def _emit_addresses(self) -> Iterator[str]:
        config, block_m, block_k = self.config, self.config.block_m, self.config.block_k
        row_vectors, row_bytes = block_k // _VECTOR_COLUMNS, config.staged_row_bytes
        threads = ("r", f"tl.arange(0, {_WARP_SIZE * config.num_warps})")
        yield f"thread = {ptx.emit_asm('mov.u32 $0, %tid.x;', 'r', [threads])}"
        yield "warp, lane = thread >> 5, thread & 31"
        yield "step = warp"
        yield "zero = thread * 0"
        yield f"shared = {ptx.emit_shared_allocation(config.get_shared_bytes(self.problem))}"
        yield f"x_row, x_column = lane // {row_vectors}, lane % {row_vectors} * {_VECTOR_COLUMNS}"
        yield f"staging = shared + warp * {block_m * row_bytes}"
        yield f"x_destination = staging + x_row * {row_bytes} + x_column * 2"
        yield f"x_fragment = staging + lane % {min(block_m, _MMA_ROWS)} * {row_bytes} + lane // 8 * 16"
        yield f"x_is_staged = (x_row < {block_m}).to(tl.int32)"
        yield f"x_row_count = tl.minimum(m_end - m_start, {block_m})"
        yield f"x_address = (X + (m_start + x_row).to(tl.int64) * X_STRIDE + step * {block_k} + x_column).to(tl.int64)"
        for strip in self.strips:
            index, position = divmod(strip, config.block_n // STRIP_ROWS)
            # Strips past the end repeat the last one; the epilogue masks their outputs.
            yield f"strip = tl.minimum(first_strip + {position}, last_strip).to(tl.int64)"
            for name, size in self.step_bytes.items():
                yield f"{name}_base{strip} = {name.upper()}{index}.to(tl.int64) + strip * {self.step_count * size}"
            for tile in self.m_tiles:
                yield from (f"{name} = zero.to(tl.float32)" for name in _name_registers(f"c{strip}_{tile}", 4))

    def _emit_prefetch(self) -> Iterator[str]:
        """Prefetches the first steps' weights into the L2 cache while the previous kernel ends."""
        step_count = min(self.step_count, _PREFETCHED_BYTES // (len(self.strips) * self.step_bytes["codes"]))
        for strip, (name, size) in itertools.product(self.strips if step_count else (), self.step_bytes.items()):
            prefetch_predicate = f"(thread == {strip % self.config.num_warps * _WARP_SIZE}).to(tl.int32)"
            yield ptx.emit_l2_prefetch(f"{name}_base{strip}", step_count * size, prefetch_predicate)

    def _emit_weight_loads(self, stage: int, lookahead: int, is_first: bool) -> Iterator[str]:
        """Loads the warp's `lookahead`-th next step. Past K, the registers keep finite values and x is zero."""
        scale_bytes, steps_ahead = self.problem.spec.scale_dtype.itemsize, lookahead * self.config.num_warps
        yield f"step_mask = (step < {self.step_count - steps_ahead}).to(tl.int32)"
        for strip, (name, size) in itertools.product(self.strips, self.step_bytes.items()):
            if name == "codes":
                suffix, register_count, stride, lane_offset = "v4.b32", 4, 4 * CHUNK_WORDS, "lane * 16"
            else:
                suffix, register_count = {1: ("u16", 1), 2: ("b32", 1), 4: ("v2.b32", 2)}[scale_bytes]
                stride, lane_offset = STRIP_ROWS * scale_bytes, f"lane // 4 * {2 * scale_bytes}"
            yield f"address = {name}_base{strip} + (step * {size} + {lane_offset}).to(tl.uint32)"
            for index in range(size // stride):
                registers = _name_registers(f"{name}{stage}_{strip}_{index}", register_count)
                opcode, offset = f"ld.global.L1::no_allocate.{suffix}", steps_ahead * size + index * stride
                defaults = ["zero"] * register_count if is_first else registers
                yield ptx.emit_global_load(registers, opcode, "address", offset, "step_mask", defaults)

    def _emit_x_loads(self, lookahead: int) -> Iterator[str]:
        column = lookahead * self.config.num_warps * self.config.block_k
        yield f"column_mask = step * {self.config.block_k} + x_column < {self.problem.spec.column_count - column}"
        for row in self.x_rows:
            yield f"x_mask = (column_mask & (x_row + {row} < x_row_count)).to(tl.int32)"
            addresses = {"x": f"x_address + X_STRIDE * {2 * row}"}
            if self.problem.norm:  # x has one row
                addresses["gamma"] = "x_address + (GAMMA.to(tl.int64) - X.to(tl.int64))"
            for name, address in addresses.items():
                registers = _name_registers(f"{name}{row}", 4)
                yield ptx.emit_global_load(registers, "ld.global.v4.b32", address, 2 * column, "x_mask", ["zero"] * 4)

    def _emit_norm_factor(self) -> Iterator[str]:
        """Splits RMSNorm's factor in two: x gets it rounded to x's dtype, and the accumulators get the remainder."""
        if not (norm := self.problem.norm):
            return
        k, dtype, limits = self.problem.spec.column_count, self.problem.dtype, torch.finfo(self.problem.dtype)
        yield f"norm_columns = tl.arange(0, {1 << (k - 1).bit_length()})"
        yield f"norm_input = tl.load(X + norm_columns, norm_columns < {k}, 0.0).to(tl.float32)"
        yield f"norm_factor = tl.rsqrt(tl.sum(norm_input * norm_input) / {k} + {norm.epsilon!r})"
        clamped = f"tl.minimum(tl.maximum(norm_factor, {limits.tiny!r}), {limits.max!r})"
        yield f"rounded_factor = {clamped}.to({get_triton_type(dtype)}).to(tl.float32)"
        yield "norm_correction = norm_factor / rounded_factor"
        yield f"packed_factor = {self.decoder.emit_operand('rounded_factor')}"

    def _emit_x_stores(self) -> Iterator[str]:
        yield ptx.WARP_BARRIER
        for row in self.x_rows:
            registers, offset = _name_registers(f"x{row}", 4), row * self.config.staged_row_bytes
            if norm := self.problem.norm:
                for x, gamma in zip(registers, _name_registers(f"gamma{row}", 4), strict=True):
                    yield f"{x} = {self.decoder.emit_fma(x, 'packed_factor', -0.0)}"
                    yield f"{x} = {self.decoder.emit_fma(x, gamma, x if norm.has_unit_offset else -0.0)}"
            yield ptx.emit_shared_store(registers, "r", "x_destination", offset, "x_is_staged")
        yield ptx.WARP_BARRIER

    def _emit_step(self, stage: int) -> Iterator[str]:
        """Computes `c += a @ b` for one step, 32 columns at a time, which is one `ldmatrix` and the smallest group."""
        for start in range(0, self.config.block_k, 32):
            for tile in self.m_tiles:
                offset = tile * _MMA_ROWS * self.config.staged_row_bytes + 2 * start
                yield ptx.emit_matrix_load(_name_registers(f"b{tile}", 4), "x_fragment", offset)
            for strip in self.strips:
                for half in range(2):
                    yield from self._emit_weight_fragments(stage, strip, half, start)
                for tile, index in itertools.product(self.m_tiles, (0, 2)):
                    a, b = _name_registers("a", 8)[2 * index :], _name_registers(f"b{tile}", 4)[index:]
                    yield ptx.emit_mma(_name_registers(f"c{strip}_{tile}", 4), a[:4], b[:2], self.problem.dtype)

    def _emit_weight_fragments(self, stage: int, strip: int, half: int, start: int) -> Iterator[str]:
        """Decodes 32 columns from `start` into the `a` registers, for rows 0 to 7 (`half=0`) or 8 to 15 of `strip`."""
        spec, reader = self.problem.spec, self.readers[0]
        bits = 8 * spec.scale_dtype.itemsize
        for name in reader.group_tensor_names:
            if start % spec.group_size == 0:
                prefix = f"{name}{stage}_{strip}_{start // spec.group_size}"
                if bits == 32:
                    yield f"entry = {prefix}_{half}"
                else:
                    yield f"entry = ({prefix}_0 << {32 - bits * (half + 1)}) & -{2 ** (32 - bits)}"
                yield f"{name}_operand{strip}_{half} = {reader.emit_group_operand(name)}"
            yield f"{name} = {name}_operand{strip}_{half}"
        for column in range(start, start + 32, 8):
            word, column_in_word = divmod(column, reader.chunk_columns // 2)
            if column_in_word == 0:
                yield f"words = codes{stage}_{strip}_{word // 2}_{2 * half + word % 2}"
                yield from self.decoder.emit_setup()
            decoded = self.decoder.emit_packed_pair(column_in_word // 8, bool(reader.group_tensor_names))
            yield f"a_{(column - start) // 4 + half} = {decoded}"

    def _emit_reduction(self) -> Iterator[str]:
        """Sums over warps. Shared memory holds float32 [num_warps / width, block_m, strips * 16, width]."""
        block_m, block_n, num_warps = self.config.block_m, self.config.block_n, self.config.num_warps
        width = min(num_warps, 4)  # partial sums in one vector load
        row_bytes = len(self.strips) * STRIP_ROWS * width * 4
        yield "tl.debug_barrier()"
        yield f"store_address = shared + warp // {width} * {block_m * row_bytes} + warp % {width} * 4"
        yield f"store_address += lane % 4 * {2 * row_bytes} + lane // 4 * {width * 4}"
        for strip, tile, index in itertools.product(self.strips, self.m_tiles, range(4)):
            row, column = tile * _MMA_ROWS + index % 2, strip * STRIP_ROWS + index // 2 * 8
            if row < block_m:
                offset, has_row = row * row_bytes + column * width * 4, f"(lane % 4 * 2 < {block_m - row}).to(tl.int32)"
                yield ptx.emit_shared_store([f"c{strip}_{tile}_{index}"], "f", "store_address", offset, has_row)
        yield "tl.debug_barrier()"
        yield f"load_address = shared + tl.arange(0, {block_m})[:, None] * {row_bytes}"
        yield f"load_address += tl.arange(0, {block_n})[None, :] * {width * 4}"
        partial_sums = _name_registers("partial_sum", num_warps)
        for index, reader in enumerate(self.readers):
            for load_index, registers in enumerate(itertools.batched(partial_sums, width)):
                offset = load_index * block_m * row_bytes + index * block_n * width * 4
                yield ptx.emit_shared_float_load(registers, "load_address", offset)
            yield f"accumulator{index} = {' + '.join(partial_sums)}"
            if reader.emit_row_scales():
                yield f"accumulator{index} *= row_scales{index}"
            if self.problem.norm:
                yield f"accumulator{index} *= norm_correction"
