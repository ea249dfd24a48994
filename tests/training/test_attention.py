import pytest
import torch

from kvcompact.attention.dense import LogitParams
from kvcompact.core.budget import Budget
from kvcompact.models.transformers_adapter import LayerInput
from kvcompact.tokenization.prompt import Prompt
from kvcompact.training.attention import CandidateSlots, SlotTensors, compute_layer_attention
from kvcompact.training.frozen_model import AttentionContext, FrozenModelRunner
from tests.support import tiny


@pytest.mark.parametrize("family", tiny.REPRESENTATIVE_FAMILIES)
def test_training_logprobs_match_engine_logprobs(family):
    model = tiny.wrap_model(tiny.build_hf_model(family))
    compactor = tiny.build_still_compactor(model)
    header_ids, span_ids, probe_ids = (tiny.create_prompt(length, seed=length).token_ids for length in (6, 48, 12))
    engine = tiny.create_engine(model, compactor, window=0, squeeze=1, span_size=48)
    context = tiny.prefill_context(engine, Prompt(header_ids + span_ids, 6))
    request = engine.add_continuation(context, probe_ids, tiny.create_greedy_params(0), 11)
    engine.run_until_finished([request])

    runner = FrozenModelRunner(model, header_ids)
    span = runner.prefill_span(span_ids, AttentionContext())
    budget = Budget.at_ratio(model.config.num_global_heads * 48, 4)
    slots = compactor.finish(compactor.compact(span, budget))
    logits = runner.compute_logits([[3, 4], probe_ids], AttentionContext(slots, 48, sliding_span=span))
    logprobs = logits[2:-1].log_softmax(-1)
    assert logprobs[range(11), probe_ids[1:]].tolist() == pytest.approx(request.logprobs, abs=2e-4)


def test_gate_gradient_approximates_loss_change_from_keeping_slot():
    torch.manual_seed(0)
    layer = LayerInput(0, torch.randn(2, 3, 8), torch.randn(1, 3, 8), torch.randn(1, 3, 8), LogitParams(0.3))
    shared_slots = SlotTensors(layer.keys, layer.values, torch.zeros(3, 3))
    output_gradient = torch.randn(3, 2, 8)
    all_slots = SlotTensors(torch.randn(1, 6, 8), torch.randn(1, 6, 8), torch.full((1, 1), -4.0))
    kept = torch.tensor([[True, False, True, False, False, True]])
    gate = torch.zeros(1, 6, requires_grad=True)

    def compute_loss(mask, candidates=None):
        kept_slots = SlotTensors(all_slots.keys[mask], all_slots.values[mask], torch.full((int(mask.sum()),), -4.0))
        return (compute_layer_attention(layer, shared_slots, [kept_slots], candidates) * output_gradient).sum()

    compute_loss(kept, CandidateSlots(all_slots, kept, gate)).backward()
    loss_changes = [
        float(compute_loss(kept | slot_mask) - compute_loss(kept & ~slot_mask))
        for slot_mask in torch.eye(6, dtype=torch.bool)
    ]
    assert gate.grad[0].tolist() == pytest.approx(loss_changes, rel=0.1, abs=1e-3)
