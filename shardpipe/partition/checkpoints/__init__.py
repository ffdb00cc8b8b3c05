"""Reading weights straight onto their stages, and writing them back."""
