"""An episode as a video for people to watch."""
