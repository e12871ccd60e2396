"""DeepSpeed configs, on this package's engine and on DeepSpeed's own. Importing it doesn't import DeepSpeed."""
