"""Offloading for a loop of the user's own, under Lightning Fabric."""
