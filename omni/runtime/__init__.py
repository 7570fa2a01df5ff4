"""What any of our processes needs: child processes, scoped values, tensors, and word of what a launch waits for."""
