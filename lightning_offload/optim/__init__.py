"""The optimizer step over offloaded state."""
