"""What a compressed model lost, and the report that says so."""
