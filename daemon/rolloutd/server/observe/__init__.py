"""What operators see: metrics, health, and the port that serves them."""
