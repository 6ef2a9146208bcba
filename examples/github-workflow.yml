# Copy to .github/workflows/tests.yml. Findings show as annotations and in the job summary.
# Without shards, keep the first job, drop its matrix, and add --threadguard-html=threadguard.html to pytest.
name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [api, db]  # folders of tests/
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # The second path is your copy of pytest-threadguard; a git URL works too.
      - run: pip install . ./vendor/pytest-threadguard
      # Until you have committed a baseline, leave its option out and take the file from the second job.
      - run: >
          pytest tests/${{ matrix.shard }} --threadguard=error --threadguard-baseline=threadguard-baseline.json
          --threadguard-json=reports/${{ matrix.shard }}.json --junitxml=reports/${{ matrix.shard }}.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports-${{ matrix.shard }}
          path: reports/

  threadguard:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install ./vendor/pytest-threadguard
      - uses: actions/download-artifact@v4
        with:
          pattern: reports-*
          merge-multiple: true
          path: reports
      - run: threadguard show reports/*.json --html threadguard.html
      # To accept this run's findings, commit the baseline from the artifact.
      - run: threadguard baseline reports/*.json --write threadguard-baseline.json
      - uses: actions/upload-artifact@v4
        with:
          name: threadguard
          path: |
            threadguard.html
            threadguard-baseline.json
