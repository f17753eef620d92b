"""Sources of images, one uint8 store grouped by class, and episodes drawn from it."""
