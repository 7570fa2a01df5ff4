"""What a request does to the forward pass, as data, and the one executor that runs it. None of it imports torch."""
