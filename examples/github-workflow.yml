# Copy to .github/workflows/tests.yml. Findings show as annotations and in the job summary.
name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # The second path is your copy of pytest-threadguard; a git URL works too.
      - run: pip install . ./vendor/pytest-threadguard
      - run: >
          pytest --threadguard=error --threadguard-baseline=threadguard-baseline.json
          --threadguard-json=threadguard.json --junitxml=junit.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: test-reports
          path: |
            threadguard.json
            junit.xml
