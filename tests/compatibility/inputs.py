"""Inputs that the tests share with `record.py`. They depend on no kvcompact code and on no random number generator."""

import hashlib
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SENTENCE_PARTS = (
    ("The driver", "A teacher", "The old farmer", "Her cousin", "The night guard", "A young painter", "The baker"),
    ("walked past", "repaired", "talked about", "painted", "waited beside", "photographed", "swept"),
    ("the bridge", "a wooden gate", "the station", "the garden wall", "an empty barn", "the harbour", "the school"),
    ("in the morning.", "before the rain.", "after lunch.", "for an hour.", "as usual.", "in silence.", "at dusk."),
)


def generate_text(sentence_count, label):
    """Return `sentence_count` sentences of about ten tokens, which are a function of `label`."""
    sentences = []
    for sentence_index in range(sentence_count):
        digest = hashlib.shake_128(f"{label} {sentence_index}".encode()).digest(len(SENTENCE_PARTS))
        parts = [options[byte % len(options)] for options, byte in zip(SENTENCE_PARTS, digest, strict=True)]
        sentences.append(" ".join(parts))
    return " ".join(sentences)


def save_tiny_model(model_directory):
    """Save a two-layer Llama with a byte-level tokenizer. Each weight is a function of its name."""
    tokens = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE)
    wrapper.save_pretrained(model_directory)
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        bos_token_id=0,
        eos_token_id=1,
    )
    module = LlamaForCausalLM(config)
    for name, weight in module.named_parameters():
        content = bytearray(hashlib.shake_128(name.encode()).digest(weight.numel()))
        weight.data.copy_(torch.frombuffer(content, dtype=torch.int8).view_as(weight) / 256 + ("norm" in name))
    module.save_pretrained(model_directory)
    return model_directory


def write_questions(path):
    """Write an `eval` input whose context is more than one span long for the tiny model."""
    context = generate_text(16, "context")
    rows = [
        {"context": context, "question": f" What about {subject}?", "answer": "painted", "max_new_tokens": 2}
        for subject in ("the bridge", "the school")
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
