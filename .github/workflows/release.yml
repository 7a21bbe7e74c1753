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
          - { target: x86_64-unknown-linux-gnu, os: ubuntu-24.04 }
          - { target: aarch64-unknown-linux-gnu, os: ubuntu-24.04-arm }
          - { target: x86_64-unknown-linux-musl, os: ubuntu-24.04, musl: true }
          - { target: aarch64-unknown-linux-musl, os: ubuntu-24.04-arm, musl: true }
          - { target: x86_64-apple-darwin, os: macos-15-intel }
          - { target: aarch64-apple-darwin, os: macos-15 }
          - { target: x86_64-pc-windows-msvc, os: windows-2022 }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: npm ci --ignore-scripts
      - if: runner.os == 'Linux'
        uses: mlugg/setup-zig@v2
        with:
          version: 0.15.2
      - if: runner.os == 'Linux'
        run: |
          pipx install cargo-zigbuild
          npm run build:linux -- ${{ matrix.target }}
      - if: runner.os != 'Linux'
        run: |
          rustup target add ${{ matrix.target }}
          node scripts/build.mjs --target ${{ matrix.target }}
      - name: The binary must need no glibc after 2.17
        if: endsWith(matrix.target, '-gnu')
        run: |
          newest="$(objdump -T native/*.node | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)"
          printf '%s\n' "$newest" GLIBC_2.17 | sort -V --check
      - if: ${{ !matrix.musl }}
        run: node --test __test__/package/smoke.test.mjs
      - if: matrix.musl
        run: docker run --rm -v "$PWD:/app" -w /app node:22-alpine node --test __test__/package/smoke.test.mjs
      - uses: actions/upload-artifact@v4
        with:
          name: binary-${{ matrix.target }}
          path: native/*.node
          if-no-files-found: error

  publish:
    if: github.event_name == 'push'
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      # For npm's trusted publishing, which takes the place of a token.
      id-token: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          # Its npm is 11.5.1 or later, as trusted publishing needs.
          node-version: 24
      - name: The tag must be the package's version
        run: test "v$(node -p 'require("./package.json").version')" = "$GITHUB_REF_NAME"
      - run: npm ci --ignore-scripts
      - run: npm run build
      - uses: actions/download-artifact@v4
        with:
          path: artifacts
      - run: npx napi artifacts --output-dir artifacts --npm-dir npm
      - name: Name this repository in each package, since npm checks it against the provenance
        run: |
          for folder in . npm/*; do
            (cd "$folder" && npm pkg set repository.type=git "repository.url=git+$GITHUB_SERVER_URL/$GITHUB_REPOSITORY.git")
          done
      - name: Publish the platform packages, then the main one without a binary
        run: |
          # npm refuses a prerelease that has no tag. The variable also reaches the `npm publish` that napi runs.
          if [[ "$GITHUB_REF_NAME" == *-* ]]; then export npm_config_tag=next; fi
          npx napi pre-publish --tag-style npm --no-gh-release
          rm native/*.node native/built.json
          npm pkg delete scripts.prepack scripts.prepare
          npm publish
