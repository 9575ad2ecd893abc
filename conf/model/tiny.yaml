# Runs on a CPU in seconds, and shrinks the workload's default sizes too.
name: tiny
hidden_size: 64
vocab_size: 2000
tiny: true
