"""Report formats. They see only findings."""
