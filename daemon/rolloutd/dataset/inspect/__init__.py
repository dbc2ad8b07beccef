"""What `rolloutd inspect` and `rolloutd verify` find out about a dataset."""
