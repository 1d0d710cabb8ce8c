"""Environments: Gridworld, gymnax and Atari."""
