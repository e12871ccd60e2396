"""What becomes of the tensors that autograd saves: kept, recomputed or offloaded."""
