"""What both checkers use: finite differences, tolerances, patterns, backups and the report."""
