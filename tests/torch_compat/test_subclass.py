import weakref

import torch
from torch._inductor.virtualized import V

from qfx.torch_compat import subclass
from qfx.torch_compat.fx_tracing import fwd_only


def test_storage_id_is_shared_by_views_and_distinct_on_meta():
    first, second = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    assert subclass.get_storage_id(first[1:]) == subclass.get_storage_id(first) != subclass.get_storage_id(second)


def test_version_counter_counts_writes_unless_preserved():
    tensor = torch.ones(2).add_(1)
    with subclass.preserve_version_counters((tensor,)):
        tensor.add_(1)
    assert subclass.get_version_counter(tensor) == 1


def test_export_and_aot_inductor_are_detected():
    results = []

    class Model(torch.nn.Module):
        def forward(self, x):
            results.append(subclass.is_exporting())
            return x + 1

    Model()(torch.ones(2))
    torch.export.export(Model(), (torch.ones(2),), strict=False)
    with V.set_aot_compilation(True):
        Model()(torch.ones(2))
    assert results == [False, True, True]


def test_skipped_methods_are_not_compiled_from_a_skipped_frame():
    def count_graphs(decorator):
        @decorator
        class Example:
            def add_one(self, x):
                return x + 1

        graphs, example = [], Example()
        call = torch.compiler.disable(lambda x: example.add_one(x), recursive=False)
        torch.compile(lambda x: call(x), backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
        return len(graphs)

    assert count_graphs(lambda cls: cls) == 1
    torch.compiler.reset()
    assert count_graphs(subclass.skip_dynamo_frames) == 0


def test_fwd_only_traces_decomposed_aten_ops():
    graph = fwd_only(lambda x: torch.nn.functional.silu(x), [torch.ones(2)]).graph
    namespaces = {node.target.namespace for node in graph.nodes if node.op == "call_function"}
    assert namespaces == {"aten"} and not graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default)


def test_swap_keeps_identity_and_references_to_the_old_data():
    first, second = torch.nn.Parameter(torch.ones(2), requires_grad=False), torch.zeros(3)
    first.tag, view, reference = "tag", first[1:], weakref.ref(first)
    subclass.swap_tensor_contents(first, second)
    assert (type(first), first.tolist(), vars(first)) == (torch.Tensor, [0, 0, 0], {}) and reference() is first
    assert view._base is second
    del second
    assert (type(view._base), view._base.tolist(), view._base.tag) == (torch.nn.Parameter, [1, 1], "tag")
    del first
    assert reference() is None


def test_parameter_sets_its_flag_on_a_subclass_instance():
    class Subclass(torch.Tensor):
        pass

    assert vars(torch.nn.Parameter(torch.ones(2).as_subclass(Subclass))) == {subclass.PARAMETER_FLAG: True}


def test_state_dict_hooks_are_the_registered_functions():
    def hook(*args):
        pass

    module = torch.nn.Module()
    module.register_state_dict_post_hook(hook)
    assert list(subclass.get_state_dict_hooks(module).values()) == [hook]
