import torch

from kvcompact.compactors import Budget, SpanKV
from kvcompact.compactors.latent import LatentCompactor


def test_untrained_latents_approximate_evenly_spaced_tokens(model):
    span = SpanKV(*torch.randn(2, 2, 2, 64, 16, device=model.device))
    slots = LatentCompactor(model.shape).to(model.device).compact(span, Budget(4 * 8))
    assert slots.positions[:8].tolist() == list(range(4, 64, 8))
    for slot_vectors, span_vectors in ((slots.keys, span.keys), (slots.values, span.values)):
        assert torch.cosine_similarity(slot_vectors, span_vectors[:, :, 4::8].flatten(0, 2)).min() > 0.95
