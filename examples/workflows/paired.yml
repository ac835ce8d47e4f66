# Runs a pull request and its base in turns on one machine. It needs no baselines and has half
# the tolerance, but slowdowns that pass one by one are never added up.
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
          fetch-depth: 2 # the merge commit and its parents; the first is the base
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt # with torch and pytest-opprof among them
      - run: pytest --opprof-against=HEAD^1 --opprof-only --opprof-markdown="$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: opprof
          path: reports/opprof.html
