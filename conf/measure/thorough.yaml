name: thorough
budget_s: 20
precision: 0.003
min_samples: 50
max_samples: 3000
energy_s: 3
