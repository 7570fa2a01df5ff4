"""vLLM's routes for reinforcement learning, which trainers such as TRL call."""
