"""Stages that decode sound and video, through PyAV."""
