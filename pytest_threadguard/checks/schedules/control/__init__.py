"""These modules run a test once, under one schedule."""
