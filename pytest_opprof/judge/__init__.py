"""Pure statistics, budgets and the verdict."""
