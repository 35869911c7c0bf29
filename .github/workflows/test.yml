name: Test

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # .ci/run expects root on Debian 12. It switches uids, makes namespaces and runs podman.
    container:
      image: python:3.11-bookworm
      options: --privileged --init
      # Podman keeps its layers here, and cannot stack them on the container's own overlay.
      volumes: ["testbed:/var/tmp"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: "24"
      - uses: mamba-org/setup-micromamba@v2
      - name: Run every check
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          bash .ci/run
