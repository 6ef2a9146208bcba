"""Plain data: findings, settings in force, rules and the baseline."""
