"""Reading weights straight onto their stages, keeping them packed or offloaded, and writing them back."""
