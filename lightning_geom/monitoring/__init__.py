"""The one core behind every framework: what is measured when, what is made of it, and where it goes."""
