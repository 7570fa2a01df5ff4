"""The "tuned" implementation: our own code for the commonest models, in a few kernel calls a layer."""
