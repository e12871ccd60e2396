"""What moves when: prefetch, staging, gradient hand-off and the block-wise optimizer step."""
