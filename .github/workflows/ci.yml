name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      # A runner's disk does not hold the environments of them all.
      matrix:
        command:
          - make lint test fuzz
          - make test-cuda test-newest && scripts/check-toolkits --quick
          - make .venv/.ready && scripts/check-toolchains --quick
          - scripts/check-versions py3.10-torch2.4.1
          - scripts/check-versions py3.15-torch2.16.0
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last is the default.
          python-version: |
            3.10
            3.15
            3.11
      - name: Make room for CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ${{ matrix.command }}

  macos:
    runs-on: macos-15 # Apple silicon: torch has had no wheel for Intel Macs since 2.2
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        command:
          - make test
          - scripts/check-versions py3.10-torch2.4.1
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.10
            3.11
      - run: ${{ matrix.command }}
