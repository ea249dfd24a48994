"""A tied embedding that is read from the packed output layer."""

import pytest
import torch

from kvcompact.kernels.cpu.capabilities import supports_numba
from kvcompact.models import linear
from kvcompact.models.fusion import fuse_linear_layers
from tests.support import tiny


@pytest.mark.skipif(not supports_numba(torch.float32), reason="needs the Numba kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_tied", [True, False])
def test_only_a_tied_embedding_is_shared_and_its_rows_are_unchanged(monkeypatch, dtype, is_tied):
    from kvcompact.kernels.cpu import linear as kernels

    def create_matmul(weight, bias):
        return kernels.PackedLinear(weight, bias) if len(weight) == 640 else linear._DenseMatmul(weight, bias)

    # No packed product is computed, so the test runs on a CPU that the kernel does not support.
    monkeypatch.setattr(kernels, "compile_kernel", lambda itemsize: type("Kernel", (), {"address": 0}))
    monkeypatch.setattr(linear, "_create_matmul", create_matmul)
    module = tiny.build_hf_model(vocab_size=640, tie_word_embeddings=is_tied).bfloat16().to(dtype).requires_grad_(False)
    token_ids = torch.randperm(640).view(2, -1)
    expected = module.get_input_embeddings()(token_ids)
    fuse_linear_layers(module, pack=True)
    embedding = module.get_input_embeddings()
    torch.testing.assert_close(embedding(token_ids), expected, rtol=0, atol=0)
    assert (embedding.weight.numel() == 0) == is_tied
