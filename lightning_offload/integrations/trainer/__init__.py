"""Offloading under Lightning's Trainer: the strategy, the callbacks and the precision plugins."""
