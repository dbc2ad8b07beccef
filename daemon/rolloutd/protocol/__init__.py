"""The wire protocol: frames and messages. No I/O. docs/protocol.md gives the bytes."""
