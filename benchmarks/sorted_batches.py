"""Embedding with an exported model at its best: on padded batches of 8 texts of similar length."""

import numpy as np


def embed_sorted(texts, tokenizer, max_length, hidden_states_of):
    encoded = tokenizer(texts, truncation=True, max_length=max_length)
    order, vectors = np.argsort(list(map(len, encoded["input_ids"]))), []
    for indexes in np.split(order, range(8, len(order), 8)):
        batch = tokenizer.pad({key: [rows[i] for i in indexes] for key, rows in encoded.items()}, return_tensors="np")
        sums = (hidden_states_of(dict(batch)) * batch["attention_mask"][..., None].astype(np.float32)).sum(1)
        vectors.append(sums / np.linalg.norm(sums, axis=1, keepdims=True))
    return np.concatenate(vectors)[np.argsort(order)]
