"""Quantized weights, which stay packed in memory."""
