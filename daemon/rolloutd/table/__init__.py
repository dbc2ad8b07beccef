"""A table's files: what they are called, where they are, how they are listed, and which rows they hold."""
