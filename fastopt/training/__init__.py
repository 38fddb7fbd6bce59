"""A training loop for models that supply their own gradients."""
