"""How each framework's devices are timed and metered.

A backend is a package that imports its framework only inside `open_backend(hardware)`, and has
`PRELOAD` and `PRELOAD_ENV`: what the process that workers fork from imports, and under what
environment.
"""
