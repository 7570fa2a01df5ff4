"""A model's own ways of writing thoughts and tool calls: finding them, holding a reply to them, and reading it."""
