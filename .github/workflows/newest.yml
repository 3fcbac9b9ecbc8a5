# padwise hooks private parts of these libraries, which any release may move.
name: Newest libraries

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's gigabytes
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make .venv/installed
      - run: .venv/bin/pip install --upgrade accelerate datasets peft torch transformers trl
      - run: .venv/bin/pytest --numprocesses auto -m "not slow and not vision"
      - run: .venv/bin/pytest -m slow --no-fork tests/audit/dry_run tests/audit/test_check_trainer.py tests/runtime/unpad
