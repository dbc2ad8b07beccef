"""The third stage: turning a table's acknowledged rows into files at the output path."""
