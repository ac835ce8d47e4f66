# Keeps one comment on the pull request up to date. A fork's run has no right to comment, so this
# follows it. It checks nothing out and runs none of the fork's code: it only reads one text file.
name: Performance comment
on:
  workflow_run:
    workflows: [Performance]
    types: [completed]
permissions:
  actions: read
  pull-requests: write
jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      RUN: ${{ github.event.workflow_run.id }}
      RUN_URL: ${{ github.event.workflow_run.html_url }}
      COMMIT: ${{ github.event.workflow_run.head_sha }}
      BRANCH: ${{ github.event.workflow_run.head_repository.owner.login }}:${{ github.event.workflow_run.head_branch }}
    steps:
      - name: Comment
        run: |
          # The number comes from GitHub, and never from the artifact, which a fork controls.
          number=$(gh api -X GET "repos/$GH_REPO/pulls" -f head="$BRANCH" \
            --jq 'map(select(.head.sha == env.COMMIT))[0].number // empty')
          [ -n "$number" ] || exit 0 # it was closed, or has a newer commit
          gh run download "$RUN" --name opprof --dir results || true
          {
            echo "<!-- opprof -->"
            if [ -f results/opprof.md ] && [ ! -L results/opprof.md ]; then
              head -c 62000 results/opprof.md
            else
              echo "### opprof: the run left no results"
            fi
            printf '\n\n[The run, with the report as its artifact](%s)\n' "$RUN_URL"
          } > comment.md
          ours='.user.login == "github-actions[bot]" and (.body | startswith("<!-- opprof -->"))'
          comment=$(gh api --paginate "repos/$GH_REPO/issues/$number/comments" \
            --jq ".[] | select($ours) | .id" | sed -n 1p)
          if [ -n "$comment" ]; then
            gh api -X PATCH "repos/$GH_REPO/issues/comments/$comment" -F body=@comment.md
          else
            gh api "repos/$GH_REPO/issues/$number/comments" -F body=@comment.md
          fi
