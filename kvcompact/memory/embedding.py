"""Mean-pooled sentence embeddings from a small transformers encoder, and the interface of their cache."""

import hashlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kvcompact.errors import format_option, translate_load_errors

Vectors = NDArray[np.float32]
MAX_TOKENS = 192


class Embedder(Protocol):
    name: str

    def __call__(self, texts: Sequence[str]) -> Vectors:
        """Return one unit-norm row per element of `texts`."""
        ...


@runtime_checkable
class StaticEmbedder(Embedder, Protocol):
    def embed_static(self, texts: Sequence[str]) -> Vectors:
        """Return the normalised sum of each text's token vectors. It needs no forward pass, and ignores word order."""
        ...


class EmbeddingKey(NamedTuple):
    message_id: int  # The logged message that owns the vector. Deleting the message deletes the vector.
    text_hash: str


class EmbeddingCache(Protocol):
    """Stores vectors as little-endian float16 bytes. A missing vector is computed again, so any may be evicted."""

    def get_embeddings(self, embedder_name: str, keys: Collection[EmbeddingKey]) -> dict[EmbeddingKey, bytes]:
        """Return the vectors of those `keys` that are stored."""
        ...

    def put_embeddings(self, embedder_name: str, vectors: Mapping[EmbeddingKey, bytes]) -> None:
        """Store `vectors`, except those that are stored already or whose message has been deleted."""
        ...


def embed_texts(embedder: Embedder, cache: EmbeddingCache, message_ids: Sequence[int], texts: Sequence[str]) -> Vectors:
    """Return one row per element of `texts`, and compute only those that `cache` lacks.

    `message_ids[i]` owns the vector of `texts[i]`. A new vector is rounded like a stored one, so the two are equal.
    """
    hashes = (hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16] for text in texts)
    keys = list(map(EmbeddingKey, message_ids, hashes))
    blobs = cache.get_embeddings(embedder.name, keys)
    if missing_texts := {key: text for key, text in zip(keys, texts, strict=True) if key not in blobs}:
        vectors = embedder(list(missing_texts.values())).astype("<f2")
        new_blobs = {key: vector.tobytes() for key, vector in zip(missing_texts, vectors, strict=True)}
        cache.put_embeddings(embedder.name, new_blobs)
        blobs |= new_blobs
    return np.array([np.frombuffer(blobs[key], "<f2") for key in keys], np.float32)


class SentenceEncoder:
    """Runs on the CPU, which leaves the GPU memory to the KV pool."""

    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoModel, AutoTokenizer

        from kvcompact.models.loader import resolve_dtype

        self.name = name
        self._lock = threading.Lock()
        dtype = resolve_dtype("auto", torch.bfloat16, torch.device("cpu"))
        with translate_load_errors(
            f"the embedding model {name} (set {format_option('embedder')} to none for keyword search only)"
        ):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(name, trust_remote_code=False, dtype=dtype).eval()
            self._token_vectors = self._model.get_input_embeddings().weight.detach().float().numpy()
            self(["Does it run?"])  # A model that is not a text encoder fails here, and not during a request.

    def __call__(self, texts: Sequence[str]) -> Vectors:
        import torch

        vectors = np.zeros((len(texts), self._model.config.hidden_size), np.float32)
        # A batch would be 1.5 times as fast, but its rounding errors would make a vector depend on the other texts.
        for row, text in enumerate(texts):
            with self._lock, torch.inference_mode():
                inputs = self._tokenizer(text, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
                pooled = self._model(**inputs).last_hidden_state.float().sum(1)
                vectors[row] = torch.nn.functional.normalize(pooled)[0].numpy()
        return vectors

    def embed_static(self, texts: Sequence[str]) -> Vectors:
        with self._lock:
            batch = self._tokenizer(list(texts), add_special_tokens=False, truncation=True, max_length=MAX_TOKENS)
        vectors = np.array([self._token_vectors[token_ids].sum(0) for token_ids in batch["input_ids"]])
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9))


class LazyEmbedder:
    """Defers `load_embedder`, which may download a model, until there are texts to embed."""

    def __init__(self, name: str, load_embedder: Callable[[str], StaticEmbedder]) -> None:
        self.name = name
        self._load_embedder = load_embedder

    def __call__(self, texts: Sequence[str]) -> Vectors:
        return self._load_embedder(self.name)(texts)

    def embed_static(self, texts: Sequence[str]) -> Vectors:
        return self._load_embedder(self.name).embed_static(texts)
