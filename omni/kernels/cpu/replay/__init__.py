"""Records a forward pass as kernel calls, torch's small operations among them, and repeats it on any batch."""
