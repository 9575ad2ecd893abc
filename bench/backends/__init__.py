"""How each framework's devices are timed and metered.

A backend is a package that imports its framework only inside its functions:
- `open_backend(hardware)` returns a `Backend`. It raises Unavailable if the framework is missing.
- `PRELOAD` and `PRELOAD_ENV` say what the process that workers fork from imports, and under what
  environment.
- `ISOLATES`, if true, gives the reference and each implementation's check a process of its own.

These make workers start sooner, and may be left out:
- `keeping_forkable()` is a context for an implementation's import in that process. It raises if
  workers could no longer be forked.
- `start_driver(device_kind)` is called in a worker that waits for its task. It takes no memory on
  the device, which the worker before may still hold.
- `share_compilations(folder)` is called in each of the processes that isolate one point.
"""
