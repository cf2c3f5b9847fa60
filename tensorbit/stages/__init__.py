"""A module for each stage, with a function of its name: paths and settings in, files out."""
