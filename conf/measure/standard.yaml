name: standard
budget_s: 5
precision: 0.01
min_samples: 20
max_samples: 300
energy_s: 1
