"""Small random-weight models, a byte-level tokenizer, and compactors with known results."""

import copy
import random
from dataclasses import replace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from kvcompact.attention.kv_tensors import KVCacheTensors
from kvcompact.compactors.base import Compactor, CompactSpan
from kvcompact.compactors.checkpoint import Checkpoint
from kvcompact.compactors.still import StillCompactor
from kvcompact.config.args import EngineArgs
from kvcompact.core.sampling import SamplingParams
from kvcompact.engine.factory import create_engine_config
from kvcompact.engine.native import NativeEngine
from kvcompact.evals.filler import generate_filler_text
from kvcompact.models.loader import resolve_device
from kvcompact.models.transformers_adapter import TransformersModel
from kvcompact.tokenization.prompt import Prompt

VOCAB_SIZE = 600
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
ALTERNATING_LAYERS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 8,
}
FAMILIES = {
    "qwen3-moe": ("qwen3_moe", EXPERTS),
    "qwen3.5, recurrent": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe, recurrent": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "qwen3-next, recurrent": ("qwen3_next", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32}),
    "gemma4, shared KV": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2, "num_key_value_heads": 1}),
    "gemma4, keys as values, experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "llama": ("llama", {}),
    "llama, no grouping": ("llama", {"num_key_value_heads": 4}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3_ROPE}}),
    "qwen2": ("qwen2", {}),
    "qwen2, sliding": ("qwen2", {"use_sliding_window": True, **ALTERNATING_LAYERS}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, yarn": (
        "qwen3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            }
        },
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral, sliding": ("mistral", {"sliding_window": 24}),
    "phi3, partial rotary": ("phi3", {"partial_rotary_factor": 0.5}),
    "phi3, sliding": ("phi3", {"sliding_window": 23}),
    "gemma2, soft caps": ("gemma2", {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8, **ALTERNATING_LAYERS}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 24, **ALTERNATING_LAYERS}),
    "gpt-oss, sinks": (
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
            **ALTERNATING_LAYERS,
        },
    ),
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE4 = {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "attention_multiplier": 0.2,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
FAMILIES |= {
    "granite": ("granite", {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "granite-moe": ("granitemoe", LOCAL_EXPERTS | {"attention_multiplier": 0.2}),
    "granite 4, attention only": ("granitemoehybrid", GRANITE4),
    "granite 4, no RoPE": ("granitemoehybrid", GRANITE4 | {"position_embedding_type": "nope"}),
    "smollm3, a layer without RoPE": ("smollm3", {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]}),
    "exaone4, global layers without RoPE": ("exaone4", ALTERNATING_LAYERS),
    "olmo": ("olmo", {}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", ALTERNATING_LAYERS),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "ministral": ("ministral", ALTERNATING_LAYERS),
    "ministral3, queries scaled by position": ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}),
    "glm, interleaved partial rotary": ("glm", {}),
    "glm4, interleaved partial rotary": ("glm4", {}),
    "glm4-moe": ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    "cohere, interleaved": ("cohere", {"logit_scale": 1.0}),
    "cohere2, interleaved, global layers without RoPE": ("cohere2", ALTERNATING_LAYERS | {"logit_scale": 1.0}),
    "ernie4.5, interleaved": ("ernie4_5", {}),
    "helium, interleaved": ("helium", {}),
    "nanochat, reversed rotation": ("nanochat", {}),
    # Every test sequence is longer than 8 tokens, so transformers uses the long table too.
    "phi3, long RoPE": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}),
    "phi": ("phi", {}),
    "gemma": ("gemma", {}),
    "qwen2-moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 32}),
    "starcoder2": ("starcoder2", {}),
    "gpt-neox": ("gpt_neox", {}),
    "seed-oss": ("seed_oss", {}),
    "apertus": ("apertus", {}),
    "stablelm": ("stablelm", {}),
    "nemotron": ("nemotron", {}),
}
# One variant per layer structure, for the slow tests.
REPRESENTATIVE_FAMILIES = [
    "llama",
    "qwen3-moe",
    "qwen3.5, recurrent",
    "gemma4, shared KV",
    "gemma4, keys as values, experts",
    "gemma2, soft caps",
    "gpt-oss, sinks",
    "granite 4, attention only",
    "smollm3, a layer without RoPE",
    "glm4, interleaved partial rotary",
    "cohere2, interleaved, global layers without RoPE",
    "phi3, long RoPE",
]
ALL_SLIDING_FAMILIES = ("mistral, sliding", "phi3, sliding")
COMPACTABLE_FAMILIES = [name for name in FAMILIES if name not in ALL_SLIDING_FAMILIES]


def build_hf_config(family="llama", **overrides):
    model_type, family_options = FAMILIES[family]
    default_options = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,  # Large enough that an error in attention changes the logits.
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    return AutoConfig.for_model(model_type, **copy.deepcopy(default_options | family_options | overrides))


def build_hf_model(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(build_hf_config(family, **overrides), attn_implementation="eager").eval()


def wrap_model(module):
    """Wrap a copy of `module`. It is on the GPU if one is available, so that the tests cover the Triton backend."""
    return TransformersModel(copy.deepcopy(module).to(resolve_device("auto")), "tiny")


def build_tokenizer(template=CHAT_TEMPLATE):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([generate_prose(20_000)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)


def save_model(directory, family="llama", seed=0, **overrides):
    build_hf_model(family, seed, **overrides).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def generate_prose(num_characters, seed=0):
    return generate_filler_text(random.Random(seed), num_characters)


def create_prompt(length, seed=0, prefix_length=5):
    return Prompt(random.Random(seed).choices(range(2, VOCAB_SIZE), k=length), prefix_length)


def build_still_compactor(model, seed=0):
    """Return an untrained compactor with perturbed weights, so that its heads retain different numbers of slots."""
    torch.manual_seed(seed)
    compactor = StillCompactor(model.shape).requires_grad_(False)
    for parameter in compactor.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return compactor.to(model.device)


class StridedCompactor(Compactor):
    """Keeps every `stride`th token of each span in every head, unchanged."""

    def __init__(self, stride=1):
        super().__init__(None)
        self.stride = stride

    @property
    def identity(self):
        return f"every {self.stride}"

    def compact(self, span, budget):
        num_layers, num_kv_heads, num_tokens, _ = span.keys.shape
        positions = torch.arange(0, num_tokens, self.stride, device=span.keys.device).float()
        keys, values = (tensor[:, :, :: self.stride].flatten(0, 2) for tensor in (span.keys, span.values))
        slot_positions = positions.repeat(num_layers * num_kv_heads)
        return CompactSpan(
            torch.full((num_layers, num_kv_heads), len(positions)),
            keys,
            values,
            torch.zeros_like(slot_positions),
            slot_positions,
        )


def create_engine(model, compactor=None, num_pages=4000, disk=None, tokenizer=None, **options):
    """`options` are fields of `EngineArgs`."""
    defaults = {"span_size": 32, "window": 16, "ratio": 4, "prefix_cache": bool(disk), "overlap_scheduling": False}
    args = EngineArgs(**defaults | options)
    model.optimize_layers(compile=False)  # Compiling takes seconds, so the tests that need it compile beforehand.
    config = create_engine_config(args, model, compactor)
    page_bytes = KVCacheTensors.get_page_bytes(model.config.head_dim, model.dtype, config.compacted_format)
    return NativeEngine(replace(config, kv_memory=num_pages * page_bytes), model, compactor, tokenizer, disk)


def create_checkpoint(model, seed=0):
    return Checkpoint(
        "still", build_still_compactor(model, seed).state_dict(), "tiny", model.fingerprint, 1.0, {"steps": 0}
    )


def create_greedy_params(max_tokens):
    return SamplingParams(max_tokens, ignore_eos=True)


def generate_greedy(engine, prompt, max_tokens=12):
    return engine.run_until_finished([engine.add_prompt(prompt, create_greedy_params(max_tokens))])[0]


def prefill_context(engine, prompt, max_context=None):
    return engine.run_until_finished([engine.add_context(prompt, max_context)])[0]


def compute_hf_logprobs(module, token_ids, positions=None):
    """Return the log-probabilities that transformers computes for `token_ids[1:]`."""
    input_ids = torch.tensor([token_ids])
    options = {} if positions is None else {"position_ids": torch.tensor([positions])}
    with torch.no_grad():
        output = module(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, **options)
    return output.logits[0, :-1].float().log_softmax(-1).gather(1, input_ids[0, 1:, None])[:, 0].tolist()
