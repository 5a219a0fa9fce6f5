"""The Synthetic Visual Reasoning Test: rules in ``problems``, carried out by ``machine``."""
