"""From rows to published files: staging, where files go, and the stores that take them."""
