"""What qfx assumes of Dynamo's sources, guards and compile ids while a backend runs."""

import torch
from torch import nn

from qfx.torch_compat.graph_inputs import add_input_guard, is_last_allowed_compile, iterate_containers


def compile_with_observer(function, observe_weight):
    def backend(module, inputs):
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if isinstance(value, nn.Parameter):
                observe_weight(node)
        return module.forward

    return torch.compile(function, backend=backend)


def test_containers_are_the_access_path_outermost_first():
    model, containers = nn.Sequential(nn.Linear(2, 2, bias=False)), []
    compile_with_observer(lambda x: model(x), lambda node: containers.extend(iterate_containers(node)))(torch.ones(2))
    modules = [container for container in containers if isinstance(container, nn.Module)]
    assert list(dict.fromkeys(modules)) == [model, model[0]]


def test_a_failed_input_guard_recompiles_up_to_the_limit():
    first, second, third = (nn.Linear(2, 2, bias=False) for _ in range(3))
    is_last = []

    def guard_weight(node):
        accepts_third = bool(is_last)
        add_input_guard(node, lambda weight: (weight is third.weight) == accepts_third, "a test guard")
        is_last.append(is_last_allowed_compile())

    compiled = compile_with_observer(lambda layer, x: layer(x), guard_weight)
    with torch._dynamo.config.patch(recompile_limit=2):
        for layer, expected in ((first, [False]), (second, [False]), (third, [False, True])):
            compiled(layer, torch.ones(2))
            assert is_last == expected
