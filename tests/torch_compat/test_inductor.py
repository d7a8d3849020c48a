"""Each patch of Inductor takes effect in a real compile, and is removed afterwards."""

import pytest
import torch

from qfx.torch_compat import inductor


@pytest.fixture
def disabled_caches():
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def test_code_kernels_graphs_and_wrapper_calls_are_observed(disabled_caches):
    codes, kernels, x = [], {}, torch.ones(4)
    compiled = torch.compile(lambda x: x.mul_(2) + 1)
    with (
        inductor.observe_output_code(codes.append),
        inductor.observe_kernels(kernels.__setitem__),
        inductor.collect_compiled_graphs() as graphs,
    ):
        compiled(x)
    (graph,), ((kernel_name, scheduler_nodes),) = graphs, kernels.items()
    assert f"{kernel_name} = async_compile" in codes[0] and scheduler_nodes[0].get_nodes()
    assert list(graph.mutated_input_idxs) == [0]

    with inductor.collect_wrapper_calls(graph) as calls:
        output = compiled(x)
    compiled(x)
    (((wrapper_input,), (wrapper_output,)),) = calls
    assert wrapper_input is x and wrapper_output is output


def test_a_graph_from_the_cache_is_observed():
    for _ in range(2):
        torch.compiler.reset()
        codes = []
        with inductor.observe_output_code(codes.append), inductor.collect_compiled_graphs() as graphs:
            torch.compile(lambda x: x + 1)(torch.ones(4))
        assert len(graphs) == 1 and "def call" in codes[0]


def trace_thin_matmul():
    """Returns the ops that a joint-graph pass sees for a batch of dot products."""
    ops = []
    torch.compiler.reset()
    options = {"joint_custom_pre_pass": lambda graph: ops.extend(node.target for node in graph.nodes)}
    torch.compile(lambda x, y: torch.bmm(x, y), options=options)(torch.ones(2, 1, 4), torch.ones(2, 4, 1))
    return ops


def test_a_decomposition_is_disabled_and_restored(disabled_caches):
    bmm = torch.ops.aten.bmm.default
    with inductor.disable_decompositions([bmm], {}):
        assert bmm in trace_thin_matmul()
    assert bmm not in trace_thin_matmul()


def test_the_version_counter_is_incremented():
    x = torch.ones(1)
    assert inductor.increment_version([x]) is None and x._version == 1
