"""What the NVIDIA driver reports."""
