"""The counterparts of scaled and grouped matmuls, whose real kernels mostly need a GPU."""

import pytest
import torch

from precision_hooks.errors import CannotCheck
from precision_hooks.shadow import products

OFFSETS = torch.tensor([3, 3, 10], dtype=torch.int32)
GROUPS = [slice(0, 3), slice(3, 3), slice(3, 10)]


@pytest.mark.parametrize(
    ("of_left", "of_right"), [((), ()), ((4, 1), (1, 256)), ((4, 2), (2, 2)), ((4, 2), (2, 256))], ids=str
)
def test_scales_for_tensors_rows_and_blocks(of_left, of_right):
    left, right, scale_a, scale_b = (
        torch.randn(4, 256),
        torch.randn(256, 256),
        torch.rand(of_left),
        torch.rand(of_right),
    )

    def scaled(matrix, scale):
        scale = torch.atleast_2d(scale)
        return matrix * torch.kron(scale, torch.ones(len(matrix) // len(scale), 256 // scale.size(1)))

    given = {"self": left, "mat2": right, "scale_a": [scale_a], "scale_b": [scale_b]}
    torch.testing.assert_close(products.scaled("", given, []), scaled(left, scale_a) @ scaled(right, scale_b))


def test_groups_of_rows_with_their_scales_and_rows_that_no_group_has():
    left, right, scale_a, scale_b = torch.randn(12, 8), torch.randn(3, 8, 5), torch.rand(12), torch.rand(3, 5)
    given = {"self": left, "mat2": right, "scale_a": scale_a, "scale_b": scale_b, "offs": OFFSETS}
    parts = [left[rows] @ right[at] * scale_a[rows, None] * scale_b[at] for at, rows in enumerate(GROUPS)]
    torch.testing.assert_close(products.scaled_grouped("", given, []), torch.cat([*parts, torch.zeros(2, 5)]))
    assert products.unwritten(given).flatten().tolist() == [False] * 10 + [True] * 2


def test_groups_along_the_sum_as_for_a_weights_gradient():
    left, right, scale_a, scale_b = torch.randn(4, 12), torch.randn(12, 5), torch.rand(3, 4), torch.rand(3, 5)
    given = {"self": left, "mat2": right, "scale_a": scale_a.flatten(), "scale_b": scale_b.flatten(), "offs": OFFSETS}
    parts = [left[:, part] @ right[part] * scale_a[at, :, None] * scale_b[at] for at, part in enumerate(GROUPS)]
    torch.testing.assert_close(products.scaled_grouped("", given, []), torch.stack(parts))


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no such dtypes")
@pytest.mark.parametrize(
    ("values", "reason"), [("float4_e2m1fn_x2", "packed 4-bit values"), ("float8_e4m3fn", "only its kernel reads")]
)
def test_what_only_the_kernel_can_read_is_refused_with_the_reason(values, reason):
    matrix, scale = torch.empty(32, 32, dtype=getattr(torch, values)), torch.empty(512, dtype=torch.float8_e8m0fnu)
    with pytest.raises(CannotCheck, match=reason):
        products.check_layout({"self": matrix, "mat2": matrix, "scale_a": scale, "scale_b": scale}, [matrix])
