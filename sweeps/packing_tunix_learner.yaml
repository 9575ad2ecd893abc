description: Tunix's learner with packing off against on, timed even where it is wrong
set:
  workload: sequence_packing
  workload.lengths: random    # with fewer packs than micro-batches, it deadlocks
  only: [tunix_learner, tunix_learner_packed]
  workload.baseline: tunix_learner
  measure.time_wrong: true
