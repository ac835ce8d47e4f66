# Holds each change to the baselines in the repository, which any machine may have recorded.
# The default shallow clone will do: pytest-opprof fetches the commits that it needs.
name: Performance
on:
  pull_request:
  push:
    branches: [main] # a regression that reached main fails here, and not in later pull requests
permissions:
  contents: read
jobs:
  opprof:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: pip install -r requirements.txt # with torch and pytest-opprof among them
      # Fetched commits, and the old code's builds and packages.
      - uses: actions/cache@v4
        with:
          path: .pytest_cache/d/opprof-*
          key: opprof-${{ github.sha }}
          restore-keys: opprof-
      - name: Check
        run: pytest --opprof --opprof-only --opprof-markdown=reports/opprof.md
      - name: Summarise
        if: ${{ !cancelled() }}
        run: if [ -f reports/opprof.md ]; then cat reports/opprof.md >> "$GITHUB_STEP_SUMMARY"; fi
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: opprof
          path: reports/opprof.*
