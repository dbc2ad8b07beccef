"""What the daemon does for systemd."""
