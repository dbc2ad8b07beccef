"""The live feed: who may subscribe to a stream, and sending them its synced batches."""
