"""The backward pass: autograd through the served weights, a block at a time."""
