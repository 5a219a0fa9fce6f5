"""Pipelines, the stages that order them, and the loader."""
