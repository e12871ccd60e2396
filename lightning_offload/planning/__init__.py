"""Sizes in, plan out: cut a model into blocks and choose a home for each tensor. Pure; allocates nothing."""
