# Every push runs the portable tests on Linux, macOS and Windows: on a binary built there, and on the one that
# `npm run build:all` makes on Linux. The whole suite runs on Linux, on each Node from 20 to 26.
name: Test

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        node: [20, 22, 24, 26]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: ${{ matrix.node }}
      - run: bash .ci/run

  tarball:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: mlugg/setup-zig@v2
        with:
          version: 0.15.2
      - run: pipx install cargo-zigbuild
      - run: npm ci --ignore-scripts
      - run: npm run build:all
      - run: npm pack
      - uses: actions/upload-artifact@v4
        with:
          name: tarball
          path: "*.tgz"
          if-no-files-found: error

  portable:
    needs: tarball
    # A binary that is built on its own platform does not need the tarball.
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, macos-15-intel, windows-2022]
        binary: [own, tarball]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: npm ci --ignore-scripts

      - if: matrix.binary == 'own'
        run: npm run build
      - if: matrix.binary == 'tarball'
        uses: actions/download-artifact@v4
        with:
          name: tarball
      - if: matrix.binary == 'tarball'
        shell: bash
        run: tar -xzf cooper-rate-limit-*.tgz --strip-components=1 package/dist package/native

      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends redis-server
      - if: runner.os == 'macOS'
        run: brew install redis
      # Redis has no Windows build. WSL 1 shares the machine's loopback and its clock.
      - if: runner.os == 'Windows'
        uses: Vampire/setup-wsl@v6
        with:
          distribution: Ubuntu-22.04
          wsl-version: 1
          additional-packages: redis-server
      - if: runner.os == 'Windows'
        shell: pwsh
        run: |
          wsl --exec redis-server --port 6390 --bind 127.0.0.1 --dir /tmp --daemonize yes
          Add-Content $env:GITHUB_ENV "TEST_REDIS_URL=redis://127.0.0.1:6390"

      - run: npm run test:portable
