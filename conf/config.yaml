# Later wins: the workload (which brings its model), the model preset, the sweep file,
# the command line.
defaults:
  - point_schema
  - hardware: auto
  - measure: standard
  - workload: grpo_loss
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

only: null          # [a,b]: the implementations to run, off-by-default ones included
output_dir: outputs
timeout_s: 600      # the limit on any one call, compilation included
find_max: null      # seq_len or batch_size: search for the largest that runs
resume: false       # skip what output_dir already holds
dry_run: false      # list the points and stop
profile: false      # trace one more call of each implementation, and list its top kernels

hydra:
  # rlsweep names the points' folders itself, inside one folder for the launch.
  run:
    dir: ${launch_dir:}
  sweep:
    dir: ${launch_dir:}
    subdir: .
  output_subdir: null
  sweeper:
    params: {}      # Hydra cannot add a key to its own default, null
  help:
    app_name: rlsweep
    template: |
      rlsweep: benchmark sweeps for the hot paths of LLM reinforcement learning.

      Usage: rlsweep [-m] [GROUP=OPTION ...] [KEY=VALUE ...]     (in a checkout: python launch.py)

      Groups
      $APP_CONFIG_GROUPS
      Sweeps
      ${sweep_names:}

      Keys
      sweep=NAME, sweep=PATH             a sweep file; other overrides win over it
      seq_len, batch_size, dtype, seed   the common axes
      only=[a,b]                         the implementations to run
      output_dir, timeout_s              where results go; the limit on one call
      resume=true                        skip what has finished
      find_max=seq_len                   the largest size that runs; or batch_size
      hardware.memory_limit_gib          treat the device as this small
      hardware.devices=[0,1]             spread the points over these GPUs
      hardware.world_size=8              the ranks of multi_gpu or multi_cpu
      hardware.mesh=[2,2]                (fsdp, tp) of tpu_mesh, gpu_mesh or cpu_mesh
      hydra/launcher=slurm               one Slurm job for each point
      dry_run, profile                   list the points; write traces
      workload.*, model.*, measure.*     see them all with --cfg job

      Examples
      rlsweep workload=grpo_loss model=tiny
      rlsweep workload=grpo_loss model=qwen3_4b -m seq_len=4096,8192
      rlsweep workload=rollout model=qwen2_5_1_5b
      rlsweep workload=generation model=opt_6_7b -m batch_size=1,8,32
      rlsweep workload=tp_qknorm hardware=multi_gpu hardware.world_size=8 -m batch_size=1,1024
      rlsweep workload=sequence_packing model=tiny hardware=cpu_mesh
      rlsweep sweep=grpo_seq_len resume=true
      rlsweep model=hf model.id=Qwen/Qwen3-8B find_max=seq_len hardware.memory_limit_gib=24
      rlsweep 'only=[eager,fused]' workload.beta=0.04 measure=quick
      rlsweep '+workload.implementations.mine={_target_:my_loss.loss,_partial_:true}'
      python -m bench.aggregate outputs/ --output report.html
      python -m bench.compare old/ new/
      python -m bench.calibrate
      python -m bench.doctor

      -m sweeps over comma-separated values. --hydra-help lists Hydra's own flags.
