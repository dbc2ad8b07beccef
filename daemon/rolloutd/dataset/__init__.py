"""Reading what was published. It needs no daemon."""
