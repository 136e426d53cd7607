"""Words: tokens, the vocabulary, and the linguistic attributes."""
