name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.target }} (${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include: # Python 3.11 gets the oldest JAX, and 3.13 the newest
          - { target: lint, python: "3.11" }
          - { target: test, python: "3.11" }
          - { target: test, python: "3.13" }
          - { target: test-slow, python: "3.11" }
          - { target: test-slow, python: "3.13" }
          - { target: test-colab, python: "3.13" }
          - { target: test-notebooks, python: "3.13" }
          - { target: test-peers, python: "3.11" }
          - { target: test-gpu-compile, python: "3.13" }
          - { target: test-install, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - if: matrix.target == 'test-peers'
        uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
