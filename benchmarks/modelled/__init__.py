"""Step times on stated machines, by the simulator's clock. Nothing here is a measurement of a GPU."""
