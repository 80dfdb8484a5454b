"""The terms of a point process: its kernels, and what its baseline varies with."""
