# A tag such as v0.1.0 builds each platform's binary, tries it on that platform, and publishes everything.
# Started by hand, it stops before publishing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - run: bash .ci/run

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The cross toolchain links against glibc 2.17, so the binary loads on old distributions too.
          - { target: x86_64-unknown-linux-gnu, os: ubuntu-24.04, flags: --use-napi-cross }
          - { target: aarch64-unknown-linux-gnu, os: ubuntu-24.04-arm, flags: --use-napi-cross }
          - { target: x86_64-unknown-linux-musl, os: ubuntu-24.04, flags: --cross-compile, musl: true }
          - { target: aarch64-unknown-linux-musl, os: ubuntu-24.04-arm, flags: --cross-compile, musl: true }
          - { target: x86_64-apple-darwin, os: macos-15-intel, flags: "" }
          - { target: aarch64-apple-darwin, os: macos-15, flags: "" }
          - { target: x86_64-pc-windows-msvc, os: windows-2022, flags: "" }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: rustup target add ${{ matrix.target }}
      - if: matrix.musl
        run: pipx install --include-deps cargo-zigbuild
      - if: matrix.musl
        uses: mlugg/setup-zig@v2
      - run: npm ci --ignore-scripts
      - run: node scripts/build.mjs --target ${{ matrix.target }} ${{ matrix.flags }}
        env:
          # ring's Arm assembly needs this with the cross toolchain's old compiler.
          CFLAGS_aarch64_unknown_linux_gnu: -D__ARM_ARCH=8
      - if: ${{ !matrix.musl }}
        run: node --test __test__/smoke.test.mjs
      - if: matrix.musl
        run: docker run --rm -v "$PWD:/app" -w /app node:22-alpine node --test __test__/smoke.test.mjs
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.target }}
          path: native/*.node
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [test, build]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - name: The tag must be the package's version
        run: test "v$(node -p 'require("./package.json").version')" = "$GITHUB_REF_NAME"
      - run: npm ci
      - uses: actions/download-artifact@v4
        with:
          path: artifacts
      - run: npx napi artifacts --output-dir artifacts --npm-dir npm
      - name: Publish the platform packages, then the main one without a binary
        env:
          NPM_TOKEN: ${{ secrets.NPM_TOKEN }}
        run: |
          registry="$(npm config get registry)"
          npm config set "${registry#https:}:_authToken" "$NPM_TOKEN"
          npx napi pre-publish --tag-style npm --no-gh-release
          rm native/*.node
          npm pkg delete scripts.prepare
          npm publish
