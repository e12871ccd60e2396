"""What runs between the model and its offloaded weights and gradients."""
