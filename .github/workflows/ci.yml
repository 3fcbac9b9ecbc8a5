name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", targets: test test-oldest }
          - { python: "3.11", targets: lint test test-slow }
          - { python: "3.12", targets: test test-sweeps test-vision }
          - { python: "3.13", targets: test test-oldest }
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's gigabytes
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface
          key: models-${{ matrix.python }}-${{ hashFiles('tests/hub_models.py') }}
      - run: make ${{ matrix.targets }}
