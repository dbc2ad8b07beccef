"""The second stage: syncing batches to a stream's log, within the spool's quota, and following that log."""
