- id: padwise
  name: padwise
  description: Check the special tokens and the chat template of each model whose files changed.
  entry: padwise pre-commit
  language: python
  files: '(^|/)pyproject\.toml$|\.(json|jsonl|jinja|txt|model|spm|tiktoken|gguf|safetensors|csv|tsv|parquet|arrow)(\.(gz|zst))?$'
  require_serial: true
