# Compares each change with the baselines in the repository. Times hold on one kind of machine
# only, so use a runner of your own, or add --opprof-work-only to both pytest commands.
name: Performance
on:
  pull_request:
  workflow_dispatch: # records baselines, for you to download and commit

permissions:
  contents: read

jobs:
  opprof:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt # with torch and pytest-opprof among them
      - if: github.event_name == 'pull_request'
        run: pytest --opprof --opprof-only --opprof-markdown="$GITHUB_STEP_SUMMARY"
      - if: github.event_name == 'workflow_dispatch'
        run: pytest --opprof-update --opprof-only --opprof-strict
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: opprof
          path: |
            reports/opprof.html
            baselines/
