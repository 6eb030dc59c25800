"""What compat/saved.py relies on."""

import torch

from precision_hooks.compat.saved import has_empty_output, output_dtype, saved_exponent, saved_tensors


def test_a_node_shows_what_it_has_saved_as_raw_saved_and_saved():
    x = torch.ones(2, requires_grad=True)
    node = (result := x.exp()).grad_fn
    assert node._raw_saved_result is not None and torch.equal(node._saved_result, result)
    if hasattr(node._raw_saved_result, "unpack_hook"):
        assert list(saved_tensors(node)) == ["result"]  # by the prefixes _raw_saved_ and _saved_


def test_what_was_saved_through_hooks_is_not_unpacked():
    unpacked = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpacked.append):
        node = torch.ones(2, requires_grad=True).exp().grad_fn
    assert saved_tensors(node) is None and not unpacked


def test_a_tensor_that_was_written_to_since_is_left_out():
    result = torch.ones(2, requires_grad=True).exp()
    node = result.grad_fn
    result.add_(1)
    assert not saved_tensors(node)


def test_the_exponent_and_the_dtype():
    x = torch.ones(2, requires_grad=True)
    node = x.half().pow(3).grad_fn
    assert saved_exponent(node) == node._saved_exponent == 3 and saved_exponent(x.pow(x).grad_fn) is None
    assert output_dtype(node) == node._input_metadata[0].dtype == torch.float16
    assert has_empty_output(x[:0].grad_fn) and not has_empty_output(node)
