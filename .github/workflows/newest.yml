# Shows when a library moves. A failure here says that the cap on JAX in pyproject.toml cannot be raised yet.
name: Newest libraries

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  make:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, venv: .venvs/test }
          - { target: test-slow, venv: .venvs/test }
          - { target: test-gpu-compile, venv: .venvs/gpu-compile, plugin: jax-cuda12-plugin }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make ${{ matrix.venv }}/installed
      # pip does not hold an upgrade to the caps of a package that is already installed: it only reports the conflict.
      - name: Upgrade past the caps
        run: |
          ${{ matrix.venv }}/bin/python -m pip install --upgrade jax ${{ matrix.plugin }} flax optax orbax-checkpoint
          ${{ matrix.venv }}/bin/python -m pip list
      - run: make ${{ matrix.target }}
