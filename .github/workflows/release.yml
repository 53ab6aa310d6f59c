name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the version
        run: test "v$(cargo pkgid --package narrowcast | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - run: .ci/run

  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --locked --out dist
          # The checkout belongs to another user in the container, where git would not read it.
          docker-options: -e NARROWCAST_COMMIT=${{ github.sha }}
          before-script-linux: cargo build --release --locked --target ${{ matrix.target }}
      - name: Try the wheel and the binary, and pack that with its completions
        env:
          NAME: narrowcast-${{ github.ref_name }}-${{ matrix.target }}
        run: |
          python3 -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/env/bin/python" -c 'import narrowcast; assert narrowcast.check("tests/fixtures/v1/out")'
          mkdir -p "$NAME/completions" packed
          cp target/${{ matrix.target }}/release/narrowcast LICENSE README.md "$NAME"
          "$NAME/narrowcast" check tests/fixtures/v1/out
          for shell in bash zsh fish; do
            "$NAME/narrowcast" completions "$shell" > "$NAME/completions/narrowcast.$shell"
          done
          tar czf "packed/$NAME.tar.gz" "$NAME"
          cp dist/*.whl packed
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: packed

  publish:
    needs: [test, build]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.whl *.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *.whl *.tar.gz SHA256SUMS
