"""Word vectors from a frozen text model."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
from tqdm import tqdm

BATCH_SIZE = 64
CACHE_VERSION = 2  # increment this if `run_encoder` returns other vectors


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


def embed_words(
    texts: list[list[str]], model_name: str, cache_directory: Path | None
) -> list[np.ndarray]:
    """Return an array (words, width) of unit vectors for each text."""
    offsets = np.cumsum([0, *map(len, texts)])
    if cache_directory is None:
        return np.split(run_encoder(texts, offsets, model_name), offsets[1:-1])
    key = json.dumps([CACHE_VERSION, model_name, texts]).encode()
    path = cache_directory / f"words-{hashlib.sha256(key).hexdigest()[:24]}.npy"
    if not path.exists():
        temporary_path = path.with_suffix(f".{os.getpid()}.partial.npy")
        np.save(temporary_path, run_encoder(texts, offsets, model_name))
        temporary_path.replace(path)
    return np.split(np.load(path, mmap_mode="r").view(np.ndarray), offsets[1:-1])


def run_encoder(texts: list[list[str]], offsets: np.ndarray, model_name: str) -> np.ndarray:
    """Pool the model's first and last layers over each word's pieces. Returns (words, width).

    A text with more pieces than the model has positions is encoded in consecutive windows.
    """
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name, use_safetensors=True).eval()
    position_count = getattr(model.config, "max_position_embeddings", 512)
    max_length = min(tokenizer.model_max_length, position_count)
    vectors = np.zeros((offsets[-1], model.config.hidden_size), np.float16)

    # (row of `vectors`, words), sorted by length to minimise padding
    queue = sorted(zip(offsets, texts, strict=False), key=lambda item: len(" ".join(item[1])))
    with tqdm(desc="Embedding", total=len(vectors), unit="word", leave=False) as progress:
        while queue:
            batch = queue[:BATCH_SIZE]
            del queue[:BATCH_SIZE]
            pieces = tokenizer(
                [words for _, words in batch],
                is_split_into_words=True,
                padding=True,
                truncation=True,
                max_length=max_length,
                return_tensors="pt",
            )
            with torch.inference_mode():
                layers = model(**pieces, output_hidden_states=True).hidden_states
            first_layer = torch.nn.functional.normalize(layers[1], dim=-1)
            last_layer = torch.nn.functional.normalize(layers[-1], dim=-1)
            piece_vectors = (first_layer + last_layer).numpy()
            for row, (offset, words) in enumerate(batch):
                word_indices = np.array([-1 if i is None else i for i in pieces.word_ids(row)])
                word_count = len(words)
                if pieces["attention_mask"][row].sum() == max_length:
                    # The last word may be cut, so it starts the next window, unless it fills this.
                    word_count = max(word_indices.max(), 1)
                    if word_count < len(words):
                        queue.append((offset + word_count, words[word_count:]))
                pooling = np.arange(word_count)[:, None] == word_indices  # (words, pieces)
                vectors[offset : offset + word_count] = l2_normalize(pooling @ piece_vectors[row])
                progress.update(word_count)
    return vectors
