"""Turn class boxes into region descriptions to train on. The result is model-labelled."""
