"""Training from a recipe: the objective, the loop, and the run directory."""
