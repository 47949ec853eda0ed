name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: debian:12
      # The tests make network namespaces, load eBPF programs and start containers.
      options: --privileged --init --cgroupns=host
    env:
      LANG: C.UTF-8
    steps:
      - name: Install git, so that the checkout has its history
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git
      - uses: actions/checkout@v4
        with:
          # The upgrade tests start from the last release's commit.
          fetch-depth: 0
      - run: .ci/run
