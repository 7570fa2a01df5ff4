"""The "batched" and "plain" implementations: transformers' own code for any model, checked at start-up."""
