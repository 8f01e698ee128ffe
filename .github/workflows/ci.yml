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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # Optional: a repository variable with the address of a page of torch's CPU wheels. Without it,
      # pip installs gigabytes of CUDA libraries, for a runner that has no GPU.
      PIP_FIND_LINKS: ${{ vars.TORCH_CPU_WHEELS }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the install check clones this checkout
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
