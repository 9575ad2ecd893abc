name: cpu
device: cpu
