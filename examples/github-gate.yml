# A workflow for the repository that holds your release.toml, whose `output` is "release".
# Set the variable NARROWCAST_GIT to narrowcast's git URL, and NARROWCAST_REV to a commit of it.
name: Quantize and gate

on:
  workflow_dispatch:
  push:
    paths: [release.toml]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Install narrowcast
        env:
          URL: ${{ vars.NARROWCAST_GIT }}
          REV: ${{ vars.NARROWCAST_REV }}
        run: cargo install --locked --git "$URL" --rev "$REV" narrowcast
      - name: Convert and verify
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: narrowcast batch release.toml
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
