"""Computing the quantities of all layers from their rows, and building a snapshot of them."""
