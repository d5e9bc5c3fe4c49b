"""Runs the CUDA kernels on the host, unchanged: `python -m tests.stand_in [pytest arguments]`.

It needs Linux and g++. It shows faults of logic, addressing and synchronisation, and nothing of
speed, of nvcc's own arithmetic, or of what overlaps in time on a GPU.
"""
