"""Annotations and training examples. Nothing here runs a network."""
