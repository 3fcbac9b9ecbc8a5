"""The real models that the tests use."""

from functools import cache

from tiny import slow
from transformers import AutoTokenizer

from padwise import SafeTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_BASE = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
XLMR = "FacebookAI/xlm-roberta-base"
MODERNBERT = "answerdotai/ModernBERT-base"
T5 = "google-t5/t5-small"
FLAN_T5 = "google/flan-t5-small"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

HUB = [
    *(SMOL, SMOL_BASE, GPT2, BERT, ROBERTA, XLMR, MODERNBERT, T5, MINILM, MPNET, SST2),
    "distilbert/distilgpt2",
    FLAN_T5,
    "intfloat/e5-small-v2",
    RERANKER,
]
# Folders of the test data.
MISTRAL, QWEN, PHI = "mistral-7b-instruct-v0.2", "qwen2.5", "phi-3-mini"
# XLM-R's vocabulary takes seconds to load, and the other slow ones repeat a quick one's kind of tokenizer.
_ONE_OF_EACH_KIND = (SMOL, BERT, T5)
HEALTHY = [*(name if name in _ONE_OF_EACH_KIND else slow(name) for name in HUB), MISTRAL, slow(QWEN), slow(PHI)]
CHAT_MODELS = [SMOL, MISTRAL, slow(QWEN), slow(PHI)]

reference = cache(AutoTokenizer.from_pretrained)
safe = cache(SafeTokenizer)
