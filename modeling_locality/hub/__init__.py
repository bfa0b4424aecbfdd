"""Uploading to the Hugging Face Hub."""
