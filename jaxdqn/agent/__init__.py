"""The pure agent and the loops that drive it."""
