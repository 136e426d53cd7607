"""Finding regions by a phrase."""
