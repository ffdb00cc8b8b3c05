"""What runs any stages: threads, links, gradients, and the gates and taps around modules."""
