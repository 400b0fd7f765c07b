"""Sets spending against budgets."""
