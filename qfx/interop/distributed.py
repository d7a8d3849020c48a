"""Sharded weights, and keeping calibration results identical across ranks."""

import contextlib
import hashlib
import io
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from ..errors import QfxError, warn
from ..torch_compat.distributed import get_default_store, get_local_tensor
from ..torch_compat.pytree import tree_leaves

JOIN_TIMEOUT_SECONDS = 5.0  # how long after the start of a job a rank waits for peers that have not started it
_CHUNK_BYTES = 1 << 22  # the store rejects large values
_FAILED = b"failed"


def shard_like(weight: Any, local: torch.Tensor) -> torch.Tensor:
    """Wraps `local` in a DTensor with the placements of `weight`, if that is one. The DTensor is always outermost."""
    if get_local_tensor(weight) is weight:
        return local
    mesh, placements = weight.device_mesh, weight.placements
    return type(weight).from_local(local, mesh, placements, shape=weight.shape, stride=weight.stride())


def run_with_rank_zero_result[Result](
    describe: Callable[[], Iterable[Any]], job: Callable[[], Result], get_formats: Callable[[Result], Iterable[Any]]
) -> Result:
    """Runs `job` on this rank, and returns rank 0's result if rank 0 runs the same job.

    A collective would hang if one rank never made this call. Instead, each rank runs the job itself and compares
    digests through the process group's store. Rank 0 sends its result only to ranks whose digest differs.

    `describe` returns the values that identify the job. They and the result hold only tensors and plain values.
    Ranks that miss each other keep their own results, but the later one raises if their `get_formats` differ.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return job()
    rendezvous = _Rendezvous(_compute_digest(map(_compute_checksum, describe())))
    try:
        result = job()
    except BaseException:
        rendezvous.report_failure()
        raise
    result = rendezvous.send_result(result) if rendezvous.rank == 0 else rendezvous.receive_result(result)
    rendezvous.check_agreement(_compute_digest(get_formats(result)), _compute_digest(tree_leaves(result)))
    return result


class _Rendezvous:
    """Pairs rank 0 with each other rank. The first of a pair to finish the job decides whether both joined in time.

    A pair's keys are named after its nonzero rank, so `peer_ranks` is all of those on rank 0, and `[rank]` elsewhere.
    """

    def __init__(self, job_id: str) -> None:
        self.rank, store = dist.get_rank(), get_default_store()
        call_index = store.add(f"qfx/{job_id}/calls/{self.rank}", 1)
        self.store: Any = dist.PrefixStore(f"qfx/{job_id}/{call_index}", store)
        self.timeout_seconds = store.timeout.total_seconds()
        self.peer_ranks = list(range(1, dist.get_world_size())) if self.rank == 0 else [self.rank]
        self.join_deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
        for peer in self.peer_ranks:
            self.store.add(f"present/{peer}", 1)

    def report_failure(self) -> None:
        self.store.set("digest" if self.rank == 0 else f"reply/{self.rank}", _FAILED)

    def send_result[Result](self, result: Result) -> Result:
        self.store.set("digest", _compute_digest(tree_leaves(result)))
        recipients = [peer for peer in self._wait_for_peers() if self._wait_for_key(f"reply/{peer}") == b"send"]
        if recipients:
            buffer = io.BytesIO()
            torch.save(result, buffer)
            chunk_count = -(-buffer.tell() // _CHUNK_BYTES)
            buffer.seek(0)
            for index in range(chunk_count):
                self.store.set(f"chunk/{index}", buffer.read(_CHUNK_BYTES))
            self.store.set("chunks", str(chunk_count))
            for peer in recipients:
                self._wait_for_key(f"received/{peer}")
            for index in range(chunk_count):
                with contextlib.suppress(RuntimeError):  # some stores do not support deletion
                    self.store.delete_key(f"chunk/{index}")
        return result

    def receive_result[Result](self, result: Result) -> Result:
        local_digest, has_joined = _compute_digest(tree_leaves(result)).encode(), bool(self._wait_for_peers())
        remote_digest = self._wait_for_key("digest") if has_joined else None
        needs_result = remote_digest not in (local_digest, _FAILED, None)
        self.store.set(f"reply/{self.rank}", "send" if needs_result else "keep")
        if needs_result and (chunk_count := self._wait_for_key("chunks")):
            buffer = io.BytesIO()
            buffer.writelines(self.store.get(f"chunk/{index}") for index in range(int(chunk_count)))
            self.store.set(f"received/{self.rank}", "yes")
            buffer.seek(0)
            return torch.load(buffer, weights_only=True)
        return result

    def check_agreement(self, formats_digest: str, result_digest: str) -> None:
        """Compares this rank's final result with that of the first rank to get here."""
        first_digests = self.store.compare_set("final", "", f"{formats_digest} {result_digest}").decode().split()
        if first_digests[0] != formats_digest:  # shards in different formats cannot be gathered
            raise QfxError(
                f"bits= chose other formats on rank {self.rank} than on a rank that calibrated at another time; "
                "call torch.distributed.barrier() before quantizing, or pass the same calibration batches on all ranks"
            )
        if first_digests[1] != result_digest:
            warn(
                f"rank {self.rank} could not share the calibration of a rank that ran it at another time, and keeps "
                "its own equally valid codes. For identical codes, call torch.distributed.barrier() before quantizing."
            )

    def _wait_for_peers(self) -> list[int]:
        """Returns the pairs in which both ranks joined. `compare_set` gives both ranks the same answer."""

        def are_both_present(peer: int) -> bool:
            return self.store.add(f"present/{peer}", 0) == 2

        def is_decided(peer: int) -> bool:
            return are_both_present(peer) or self.store.check([f"joined/{peer}"])

        _wait_until(lambda: all(map(is_decided, self.peer_ranks)), self.join_deadline)
        votes = {peer: "yes" if are_both_present(peer) else "no" for peer in self.peer_ranks}
        return [peer for peer, vote in votes.items() if self.store.compare_set(f"joined/{peer}", "", vote) == b"yes"]

    def _wait_for_key(self, key: str) -> bytes | None:
        """Returns the value that a joined peer sets for `key`, or None after the store's timeout."""
        is_set = _wait_until(lambda: self.store.check([key]), time.monotonic() + self.timeout_seconds)
        return self.store.get(key) if is_set else None


def _wait_until(condition: Callable[[], bool], deadline: float) -> bool:
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_true


def _compute_checksum(value: Any) -> Any:
    """Reduces a tensor to integer sums of its bits, which are exact on any device and avoid copying it to the CPU."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().contiguous().view(torch.int16).sum(-1, dtype=torch.int32)


def _compute_digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        is_tensor = isinstance(value, torch.Tensor)
        digest.update(value.cpu().contiguous().view(torch.uint8).numpy().data if is_tensor else repr(value).encode())
    return digest.hexdigest()
