"""Models and budgets from logs."""
