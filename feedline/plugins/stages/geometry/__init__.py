"""Stages that move pixels, in an image and its masks alike."""
