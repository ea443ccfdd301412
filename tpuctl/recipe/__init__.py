"""Recipes: their models, how they are read, and the accelerator catalogue."""
