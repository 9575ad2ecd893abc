# One device: a GPU if there is one.
name: auto
device: auto
