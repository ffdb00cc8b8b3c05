"""What runs any stages: threads, links, gradients, and the wrappers around blocks."""
