"""Accumulates the Hessians of a model's weights and runs GPTQ on them, a few blocks at a time.

Each batch runs in its own thread, and suspends at the first block whose Hessians would exceed the memory budget. Once
all are suspended, GPTQ runs on the collected blocks, their Hessians are freed, and the batches resume. No layer runs
twice, so time is linear in depth, and nothing is assumed about the model's structure.
"""

import collections
import functools
import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ...algorithms.gptq import GptqProblem, HessianAccumulator, quantize_with_gptq
from ...errors import QfxError
from ...interop.language_models import compute_token_weights, limit_logits
from ...torch_compat.dispatch import disable_autocast
from ...utils import ProgressCallback, release_freed_memory, show_progress
from ..convert import get_offloaded_weight
from ..execution import Batch
from ..model_state import find_calibration_containers, snapshot_containers
from ..plan import WeightPlan
from ..reasons import Reason
from .context import CalibrationContext, Probes
from .scheduler import SuspendFunction, run_round_robin

# The memory budget for Hessians. A single block may exceed it.
_MAX_CPU_HESSIAN_BYTES, _MAX_ACCELERATOR_HESSIAN_BYTES = 1 << 27, 1 << 30


def run_gptq_on_batches(
    context: CalibrationContext, module: nn.Module, batches: Sequence[Batch], indices: Sequence[int]
) -> list[WeightPlan]:
    """Calls `module` on `batches`, and returns all of `context.plans`, with those at `indices` calibrated."""
    probes = Probes(context)
    element_count = sum(context.plans[index].weight.numel() for index in indices)
    needs_logits = any(context.plans[index].is_embedding_or_head for index in indices)
    with context.swap_parameters(probes.weights), show_progress("Calibrating", 2 * element_count) as advance:
        collector = _HessianCollector(context, indices, advance, len(batches))

        def run_batch(batch: Batch, suspend: SuspendFunction) -> None:
            batch = context.move_batch(batch)
            batch = batch if needs_logits else replace(batch, kwargs=limit_logits(module, batch.kwargs))
            observer = functools.partial(collector.add_input, suspend, compute_token_weights(batch.args, batch.kwargs))
            with torch.no_grad(), context.enable_autocast(), probes.intercept_ops(observer):
                batch.run(module)

        tasks = [functools.partial(run_batch, batch) for batch in batches]
        containers = find_calibration_containers(context.model)
        run_round_robin(tasks, collector.quantize_active_blocks, lambda: snapshot_containers(containers))
    plans = collector.plans
    for index in indices:
        if plans[index].calibrated_tensors is None and not plans[index].is_embedding_or_head:  # a lookup has no Hessian
            plans[index] = plans[index].with_reason(Reason.DATA_FREE, "no calibration input reached it")
    return plans


class _HessianCollector:
    def __init__(
        self, context: CalibrationContext, indices: Sequence[int], advance: ProgressCallback, batch_count: int
    ) -> None:
        self.context, self.plans, self.advance, self.batch_count = context, list(context.plans), advance, batch_count
        self.block_names = {index: _get_block_name(context.plans[index].name) for index in indices}
        self.block_bytes = collections.Counter[str]()
        for index, block in self.block_names.items():
            self.block_bytes[block] += 4 * context.get_expert_count(index) * context.get_spec(index).column_count ** 2
        is_cpu = context.get_device(indices[0]).type == "cpu"
        self.max_bytes = _MAX_CPU_HESSIAN_BYTES if is_cpu else _MAX_ACCELERATOR_HESSIAN_BYTES
        self.active_blocks: set[str] = set()
        self.finished_blocks: set[str] = set()
        self.hessians: dict[int, dict[range, HessianAccumulator]] = {}  # by weight index, then rows, such as an expert

    def add_input(
        self,
        suspend: SuspendFunction,
        token_weights: torch.Tensor | None,
        index: int,
        rows: range,
        x: torch.Tensor,
        is_routed: bool,
    ) -> None:
        """Adds `x.T @ x` to the Hessian of `rows` of weight `index`. Suspends the batch until its block fits."""
        block = self.block_names.get(index)
        while block and block not in self.active_blocks and block not in self.finished_blocks:
            needed_bytes = sum(self.block_bytes[name] for name in (*self.active_blocks, block))
            if self.active_blocks and needed_bytes > self.max_bytes:
                suspend()
            else:
                self.active_blocks.add(block)
        if block not in self.active_blocks or not x.numel():
            return
        x = x.reshape(-1, x.shape[-1]).to(self.context.get_device(index), torch.float32, copy=True)
        if token_weights is not None and len(token_weights) == len(x) and not is_routed:
            x = x.mul_(token_weights.to(x.device).sqrt()[:, None])
            x = x if token_weights.all() else x[token_weights.to(x.device) > 0]
        if len(x):
            with disable_autocast():
                self.hessians.setdefault(index, {}).setdefault(rows, HessianAccumulator(x.shape[1])).add_inputs(x)
            self.advance(len(rows) * x.shape[1] / self.batch_count)

    def quantize_active_blocks(self) -> None:
        context, hessians = self.context, self.hessians
        self.finished_blocks |= self.active_blocks
        self.active_blocks, self.hessians = set(), {}
        for index, by_rows in hessians.items():
            if not all(hessian.get_diagonal().sum().isfinite() for hessian in by_rows.values()):
                raise QfxError(f"on the calibration data, the input of {self.plans[index].name} holds NaN or inf")
        release_freed_memory()
        problems = [GptqProblem(context.get_spec(i), context.load_matrix(i), hessians[i]) for i in hessians]
        for index, tensors in zip(hessians, quantize_with_gptq(problems, self.advance), strict=True):
            # Results stay off the accelerator until the model is changed, which happens once nothing can fail.
            plan, tensors = self.plans[index], {name: tensor.cpu() for name, tensor in tensors.items()}
            entry = get_offloaded_weight(plan.parameter_refs[0], context.offloaded)
            row_count = context.get_spec(index).row_count
            if missed_count := row_count - len(set().union(*hessians[index])):
                plan = plan.with_reason(Reason.PARTLY_DATA_FREE, missed_count, row_count)
            self.plans[index] = replace(plan, calibrated_tensors=entry.offload_tensors(tensors) if entry else tensors)


def _get_block_name(weight_name: str) -> str:
    """Returns "layers.3" for "layers.3.mlp.up.weight", and for its experts, which a batch may reorder or skip."""
    return re.sub(r"(?<=\d)\.\D*$", "", weight_name.partition("expert")[0].rpartition(".")[0]) or "."
