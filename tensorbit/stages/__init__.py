"""One module per workflow stage. Stages share files, never imports."""
