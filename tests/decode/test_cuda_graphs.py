"""Streams, threads and failures during a CUDA graph capture."""

import concurrent.futures

import pytest
import torch

from qfx.compiler.capture.executors import CudaGraphExecutor, StepMemory
from tests.decode.models import NEW_TOKEN_COUNT, assert_matches_reference, create_model, create_prompt
from tests.helpers import needs_gpu

pytestmark = needs_gpu


@pytest.fixture
def executor():
    return CudaGraphExecutor.create(torch.device("cuda", torch.cuda.current_device()))


def test_another_thread_allocates_samples_and_reads_during_a_capture(executor):
    source = torch.ones(4, device="cuda")

    def sample_token():
        return torch.multinomial(torch.ones(1 << 22, device="cuda"), 1).item()

    with concurrent.futures.ThreadPoolExecutor(1) as threads:

        def double_source():
            threads.submit(sample_token).result()
            return source * 2

        replay, output = executor.capture(double_source, StepMemory())
    source.fill_(3)
    replay(1)
    assert output.tolist() == [6] * 4


def test_a_failed_capture_leaves_the_device_usable(executor):
    source = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        executor.capture(lambda: source.sum().item(), StepMemory())
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.current_stream() == executor.stream
    assert torch.rand(4, device="cuda").sum().item() > 0
    torch.cuda.empty_cache()
    replay, output = executor.capture(lambda: source + 1, StepMemory())
    replay(1)
    assert output.tolist() == [2] * 4


def test_a_graph_with_cublas_outlives_another(executor):
    matrix = torch.ones(16, 4096, device="cuda", dtype=torch.float16)
    first = executor.capture(lambda: matrix @ matrix.T, StepMemory())
    replay, output = executor.capture(lambda: matrix @ matrix.T, StepMemory())
    del first
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor's own captures do
    torch.cuda.empty_cache()
    replay(1)
    assert (output == 4096).all()


def test_generate_runs_on_the_callers_stream(counts, eager_blocks):
    model = create_model()
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            assert_matches_reference(model, create_prompt())
    assert counts.replays == 3 * (NEW_TOKEN_COUNT - 1)


def test_the_loop_does_not_synchronize_between_tokens(eager_blocks):
    model = create_model()
    model.generate(**create_prompt(), max_new_tokens=3)

    def forbid_synchronization(input_ids, scores):
        torch.cuda.set_sync_debug_mode("error" if 8 <= input_ids.shape[1] < 12 else "default")
        return scores

    try:
        model.generate(**create_prompt(), max_new_tokens=10, logits_processor=[forbid_synchronization])
    finally:
        torch.cuda.set_sync_debug_mode("default")
