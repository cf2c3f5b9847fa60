"""Containers and checkpoints, readable without torch."""
