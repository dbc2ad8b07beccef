"""Gymnasium's spaces as JSON and as layouts, and back."""
