name: quick
budget_s: 1
precision: 0.05
min_samples: 6
max_samples: 30
energy_s: 0.5
