"""Generating text from packed weights."""
