# Holds each change to the baselines in the repository, which any machine may have recorded.
# Time is compared by running the commit that recorded them, so hosted runners will do.
name: Performance
on: pull_request

permissions:
  contents: read

jobs:
  opprof:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # each baseline's commit must be there
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt # pinned, with torch and pytest-opprof among them
      - run: pytest --opprof --opprof-only --opprof-markdown="$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: opprof
          path: reports/opprof.html
