"""Pipelines in other libraries: torch, torchdata, Lightning, Accelerate and transformers."""
