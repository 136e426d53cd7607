"""Weights, caches, and the migrations of all stored formats."""
