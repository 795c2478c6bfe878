# Converts one step of a training run, checks it on a candidate branch of the Hub, and then publishes it.
#
# Set RUN, BASE, MODEL and MAX_LOSS below, and put a text to score in held-out.txt. The repository needs the
# secrets HF_TOKEN and GCP_CREDENTIALS, and the variable STREAMCONV, which is OWNER/NAME of streamconv's
# repository on GitHub.
name: Publish a model

on:
  workflow_dispatch:
    inputs:
      step:
        description: The number of a milestone
        required: true

concurrency: publish-model

env:
  RUN: gs://my-bucket/my-run
  BASE: hf://org/base
  MODEL: hf://org/model
  MAX_LOSS: "2.5"
  STEP: ${{ inputs.step }}
  HF_TOKEN: ${{ secrets.HF_TOKEN }}

jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.STREAMCONV }}
          path: streamconv-source
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: google-github-actions/auth@v2
        with:
          credentials_json: ${{ secrets.GCP_CREDENTIALS }}

      - name: Install streamconv
        run: pip install './streamconv-source[gcs,hub,text]'

      - name: Define a command that tries again when streamconv says that this may help
        run: |
          cat > "$RUNNER_TEMP/with-retries" <<'END'
          #!/usr/bin/env bash
          for attempt in 1 2 3; do
            streamconv "$@" --json > result.json
            status=$?
            cat result.json
            if [ "$status" = 0 ] || [ "$attempt" = 3 ] || ! jq -e .error.retry result.json; then
              exit "$status"
            fi
            sleep "${RETRY_PAUSE:-60}"
          done
          END
          chmod +x "$RUNNER_TEMP/with-retries"
          echo "$RUNNER_TEMP" >> "$GITHUB_PATH"

      - name: Convert to the candidate branch
        run: with-retries convert "$RUN" "$MODEL@candidate" --step "$STEP" --base "$BASE" --overwrite

      - name: Verify the candidate
        run: with-retries verify "$RUN" "$MODEL@candidate" --step "$STEP" --base "$BASE"

      - name: Score the candidate
        run: with-retries score "$MODEL@candidate" --text-file held-out.txt --max-loss "$MAX_LOSS"

      # This gives the same bytes as the candidate, and the Hub is not sent a shard that it already has.
      - name: Publish on the main branch
        run: with-retries convert "$RUN" "$MODEL" --step "$STEP" --base "$BASE" --overwrite
