"""Results, statistics, tables and the report."""
