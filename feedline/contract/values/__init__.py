"""The values that users' code takes and gives: arrays, tensors, pictures and their functions."""
