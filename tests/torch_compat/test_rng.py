"""What qfx assumes of random ops: their tag, their `generator` overloads, and the default generators."""

import pytest
import torch
import torch.nn.functional as F

from qfx.torch_compat.rng import PrivateRng, reseed_temporarily

DRAWS = {
    "rand": lambda: torch.rand(5),
    "randn_like": lambda: torch.randn_like(torch.empty(5)),
    "randint": lambda: torch.randint(3, 1000, (5,)),
    "randperm": lambda: torch.randperm(9),
    "out": lambda: torch.randn(5, out=torch.empty(5)),
    "random_": lambda: torch.empty((), dtype=torch.int64).random_(),
    "multinomial": lambda: torch.multinomial(torch.ones(9), 5),
    "dropout": lambda: F.dropout(torch.ones(40)),
    "rrelu": lambda: F.rrelu(-torch.ones(5), training=True),
    "own_generator": lambda: torch.rand(5, generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_private_draws_equal_those_of_the_default_generator_and_do_not_advance_it(name):
    with PrivateRng().activate():
        actual = DRAWS[name](), DRAWS[name]()
    assert all(torch.equal(values, DRAWS[name]()) for values in actual)


def test_manual_seed_applies_to_private_draws():
    with PrivateRng().activate():
        torch.rand(5)
        torch.manual_seed(7)
        actual = torch.rand(5)
    assert torch.equal(actual, torch.rand(5, generator=torch.Generator().manual_seed(7)))


@pytest.mark.parametrize("probability", [0.0, 0.5])
def test_an_op_without_a_generator_argument_does_not_advance_the_default_generator(probability):
    state, rng = torch.get_rng_state(), PrivateRng()
    with rng.activate():
        torch.native_dropout(torch.ones(9), probability, True)
    assert rng.has_drawn == bool(probability)
    assert not probability or torch.equal(state, torch.get_rng_state())


def test_overlapping_reseeds_restore_the_original_state():
    state, first, second = torch.get_rng_state(), reseed_temporarily(), reseed_temporarily()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    inside = torch.rand(5)
    second.__exit__(None, None, None)
    assert torch.equal(state, torch.get_rng_state()) and not torch.equal(inside, torch.rand(5))
