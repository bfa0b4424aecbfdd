"""Uploads models to the Hugging Face Hub."""
