# A workflow for the repository that holds your release.toml, whose `output` is "release".
# Set the variable NARROWCAST_WHEEL to the URL of a release's x86-64 wheel, with #sha256=HASH after it.
name: Quantize and gate

on:
  workflow_dispatch:
  push:
    # The job file, recipes, data, and this workflow.
    paths:
      - "**.toml"
      - "**.json"
      - "**.jsonl*"
      - "**.parquet"
      - "**.csv"
      - "**.tsv"
      - "**.txt"
      - data/**
      - .github/workflows/**

permissions:
  contents: read

# Each run continues from the one before it.
concurrency: gate-${{ github.ref }}

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - name: Install narrowcast
        env:
          WHEEL: ${{ vars.NARROWCAST_WHEEL }}
        run: pipx install "narrowcast @ $WHEEL"

      # A batch checks what it finds, and redoes only the jobs whose source, recipe, data or limits have changed.
      # Whoever can run a workflow here can read its caches and artifacts, so keep a private model's repository private.
      - uses: actions/cache/restore@v4
        with:
          path: release
          key: release-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: release-
      - name: Convert and verify
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: narrowcast batch release.toml
      - uses: actions/cache/save@v4
        if: ${{ always() && hashFiles('release/results.json') != '' }}
        with:
          path: release
          key: release-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Keep the checkpoints, if every job has passed
        uses: actions/upload-artifact@v4
        with:
          name: checkpoints
          path: release
          # Quantized weights do not shrink.
          compression-level: 0
      - name: Show the results
        if: ${{ !cancelled() && hashFiles('release/results.md') != '' }}
        run: cat release/results.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results
          path: |
            release/results.*
            release/reports
